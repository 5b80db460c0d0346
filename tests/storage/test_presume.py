"""On Postgres, a new conversation is claimed by its first commit."""

import pytest

from perdure.core.log import Append
from perdure.storage import Write, open_store
from tests.storage.writes import A, B, kept


@pytest.fixture
async def nodes(postgres):
    url = postgres.create_database()
    async with open_store(url) as one, open_store(url) as other:
        yield one, other


def first_write(store, key):
    return Write(key, store.presume(key).epoch, Append(kept(1), status="running"))


async def test_the_first_commit_makes_it_ours_and_may_be_repeated(nodes):
    one, other = nodes
    write = first_write(one, A)
    assert await other.read({A: 0}) == {}
    assert await one.commit([write]) == set()
    assert await one.commit([write]) == set()
    assert await one.commit([write._replace(append=Append(kept(2)))]) == set()
    assert await other.claim({A: 0}) == {}
    await one.release({A: write.epoch})
    claim = (await other.claim({A: 0}))[A]
    assert claim.rows == kept(1, 2)
    assert claim.epoch > write.epoch


async def test_of_two_nodes_that_presume_one_conversation_only_the_first_to_commit_has_it(nodes):
    one, other = nodes
    late = first_write(one, A)._replace(append=Append(kept(1, 2)))
    assert await other.commit([first_write(other, A)]) == set()
    assert await one.commit([late, first_write(one, B)]) == {A}
    assert await one.read({A: 0, B: 0}) == {A: kept(1), B: kept(1)}


@pytest.mark.parametrize("claimer", [0, 1])
async def test_one_that_was_ever_claimed_cannot_be_presumed(nodes, claimer):
    epoch = (await nodes[claimer].claim({A: 0}))[A].epoch
    assert await nodes[claimer].commit([Write(A, epoch, Append(kept(1)))]) == set()
    write = first_write(nodes[0], A)
    assert await nodes[0].commit([write._replace(append=Append(kept(1, 2)))]) == {A}
    assert await nodes[0].read({A: 0}) == {A: kept(1)}
