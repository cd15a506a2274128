"""Checks the values of flags."""

import argparse
import math
import re
from collections.abc import Callable
from typing import Any

from dipaco.run.hours import Hours

LOOPBACK = "127.0.0.1"


class Listed(argparse.Action):
    """Takes values with spaces or commas between. Its `type` gives a list for each word."""

    def __call__(self, _: object, namespace: argparse.Namespace, lists: Any, flag: str | None = None) -> None:
        if lists and not any(lists):
            raise argparse.ArgumentError(self, "expected at least one value")
        setattr(namespace, self.dest, [*self._earlier(namespace), *(each for values in lists for each in values)])

    def _earlier(self, namespace: argparse.Namespace) -> list[Any]:
        return []


class Extended(Listed):
    """A repeated flag adds to its list."""

    def _earlier(self, namespace: argparse.Namespace) -> list[Any]:
        return list(getattr(namespace, self.dest))


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def urls(text: str) -> list[str]:
    """A comma may be part of a URL's path, but not if another URL follows it."""
    parts = re.split(r",(?=\s|$|\w+://)", text)
    return [each for part in parts for each in (part.split() if "://" in part else words(part))]


def run_id(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{12,64}", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be 12 to 64 hexadecimal digits, the start of a run's id")
    return text


def public_name(text: str) -> str:
    from dipaco.run.cards import MAX_NAME  # here, so that --help stays quick

    if len(text) > MAX_NAME or not text.isprintable():
        raise argparse.ArgumentTypeError(f"{text!r} must be at most {MAX_NAME} printable characters")
    return text.strip()


def at_least(least: int, kind: type[float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text!r} must be a number of at least {least}")
        return kind(text)

    return number


def hours(text: str) -> list[Hours]:
    spans = [span for word in words(text) if (span := Hours.parse(word))]
    if len(spans) < len(words(text)):
        raise argparse.ArgumentTypeError(f"{text!r} must be two different times of day, as in 22-7 or 9:30-17:00")
    return spans


def endpoint(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (re.fullmatch("[0-9]{1,5}", port) and 1 <= int(port) <= 65_535):
        raise argparse.ArgumentTypeError(f"{text!r} must be a port, or HOST:PORT, as in 9464 or 0.0.0.0:9464")
    return host.strip("[]") or LOOPBACK, int(port)
