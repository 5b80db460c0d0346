import pytest

from tests.nodes.cluster import Cluster


@pytest.fixture
def cluster(postgres, tmp_path):
    with Cluster(postgres.create_database(), tmp_path) as cluster:
        yield cluster
