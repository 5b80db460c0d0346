"""A mutation that keeps its input valid JSON, so that the fuzzer gets past the parser to the fields."""

import json
import random

VALUES = [
    None,
    True,
    0,
    -1,
    1.5,
    2**70,
    "",
    "c",
    "c1",
    "u1",
    "turn",
    "text",
    "user",
    "\ud83d",
    "\0",
    [],
    {},
    [[]],
    [{}],
    [None],
]


def mutate_json(data, seed):
    """One value of one line is replaced or removed, or the line is repeated. None if that line is not JSON."""
    rng, lines = random.Random(seed), data.split(b"\n")
    at = rng.randrange(len(lines))
    if rng.random() < 0.1:
        lines.insert(rng.randrange(len(lines) + 1), lines[at])
        return b"\n".join(lines)
    try:
        lines[at] = json.dumps(_changed(json.loads(lines[at]), rng), separators=(",", ":")).encode()
    except (ValueError, RecursionError):
        return None
    return b"\n".join(lines)


def _changed(value, rng):
    if isinstance(value, str) and value.startswith('{"') and rng.random() < 0.9:
        return json.dumps(_changed(json.loads(value), rng))
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = _changed(value[key], rng)
    return value
