"""The fuzzer's targets, on seeded changes to good input. `make fuzz` searches far longer."""

import json
from random import Random

import pytest

from tests.support.fuzz.targets import TARGETS, read

CHANGES = 150
ODD = [None, True, 0, -1, 1, 2**63 - 1, 2**63, 1e-320, 1e308, "", "\x1b[2J\n[red]", "../..", "9" * 5000, [], [[]], {}]


def places_in(value):
    inners = enumerate(value) if isinstance(value, list) else value.items() if isinstance(value, dict) else ()
    for name, inner in inners:
        yield value, name
        yield from places_in(inner)


def changed(content, random):
    if content.startswith(b"{") and random.random() < 0.8:
        holder, place = random.choice(list(places_in(value := json.loads(content))))
        holder[place] = random.choice(ODD)
        return json.dumps(value).encode()
    start = random.randrange(len(content))
    return content[:start] + random.randbytes(random.randrange(4)) + content[start + random.randrange(4) :]


@pytest.mark.parametrize("name", TARGETS)
def test_good_input_is_used_and_changed_input_is_used_or_refused_in_words(name):
    examples, random = TARGETS[name].examples, Random(0)
    assert all(read(name, example) for example in examples)
    assert not read(name, b"[" * 100_000)
    assert not all([read(name, changed(random.choice(examples), random)) for _ in range(CHANGES)])  # noqa: C419
