"""Replays what the fuzzer has found, and runs a seeded sample of its mutations."""

from pathlib import Path

import pytest

from tests.fuzz.mutate import mutate_json
from tests.fuzz.targets import TARGETS, seeds


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("found/*")), ids=lambda path: path.name)
def test_an_input_that_once_broke_a_parser_is_handled(path):
    TARGETS[path.name.partition("-")[0]](path.read_bytes())


@pytest.mark.parametrize("name", TARGETS)
def test_a_changed_field_never_breaks_the_conversation(name):
    for data in seeds(name):
        TARGETS[name](data)
        for seed in range(40):
            TARGETS[name](mutate_json(data, seed) or data)
