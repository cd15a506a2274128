"""Fuzzes the targets with atheris. The arguments are libFuzzer's, such as -max_total_time=600."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["dipaco"]):
    from tests.support.fuzz.targets import TARGETS, read

NAMES = list(TARGETS)


def one_input(content):
    if content:
        read(NAMES[content[0] % len(NAMES)], content[1:])


with tempfile.TemporaryDirectory() as corpus:
    for number, name in enumerate(NAMES):
        for index, example in enumerate(TARGETS[name].examples):
            Path(corpus, f"{number}-{index}").write_bytes(bytes([number]) + example)
    atheris.Setup([sys.argv[0], corpus, "-timeout=10", "-rss_limit_mb=2000", *sys.argv[1:]], one_input)
    atheris.Fuzz()
