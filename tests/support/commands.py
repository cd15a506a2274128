"""Runs a command in the test's own process."""

import pytest

from dipaco.cli.main import main

BRIEF = ("training.inner_steps=2", "training.tokens_per_path=10240")  # ten rounds, so past the first snapshot
LEARNING = ("training.inner_steps=10", "training.tokens_per_path=51200")  # enough to lower perplexity clearly


def call_main(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(each) for each in arguments])
    return stop.value.code
