"""Keeps Python's garbage collector from looking where there is no garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """For imports. What they make stays, and searching it again and again takes a tenth of their time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # these two move everything to the oldest generation, unsearched
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()


def collect_seldom() -> None:
    """A group commit holds thousands of short-lived objects at once, which by default sets off collection after
    collection: a fifth of the CPU, and pauses that every viewer sees. What is loaded by now is never garbage.

    A higher first threshold would save little, and a wave of new connections would meet longer pauses."""
    gc.freeze()
    gc.set_threshold(15_000, 33, 10)
