"""Helpers that tests and benchmarks share. Test files import from here, never from each other."""

from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
