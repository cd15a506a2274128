"""The flags that several commands share, and the checks of their values."""

import argparse
import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import platformdirs

from dipaco.run import serving_defaults
from dipaco.run.hours import Hours
from dipaco.run.usual_volunteer import HOME_UPLOAD_MBIT, USUAL_GPU_GB, USUAL_GPU_TFLOPS

LOOPBACK = "127.0.0.1"


class Listed(argparse.Action):
    """A flag whose values may have spaces or commas between them. Its `type` gives a list for each word."""

    def __call__(self, _: object, namespace: argparse.Namespace, lists: Any, flag: str | None = None) -> None:
        if lists and not any(lists):
            raise argparse.ArgumentError(self, "expected at least one value")
        setattr(namespace, self.dest, [*self._earlier(namespace), *(each for values in lists for each in values)])

    def _earlier(self, namespace: argparse.Namespace) -> list[Any]:
        return []


class Extended(Listed):
    """A `Listed` flag that adds to its list when it is repeated."""

    def _earlier(self, namespace: argparse.Namespace) -> list[Any]:
        return list(getattr(namespace, self.dest))


def words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def urls(text: str) -> list[str]:
    """Split a list of URLs. A comma may be part of a URL's path, but not if another URL follows it."""
    parts = re.split(r",(?=\s|$|\w+://)", text)
    return [each for part in parts for each in (part.split() if "://" in part else words(part))]


def run_id(text: str) -> str:
    if not re.fullmatch("[0-9a-f]{12,64}", text):
        raise argparse.ArgumentTypeError(f"{text!r} must be 12 to 64 hexadecimal digits, the start of a run's id")
    return text


def public_name(text: str) -> str:
    from dipaco.run.certificates import MAX_NAME  # here, so that --help stays quick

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


def folder(parser: argparse.ArgumentParser, help: str, nargs: str | None = None) -> None:
    parser.add_argument("dir", type=Path, metavar="DIR", nargs=nargs, help=help)


def data(parser: "argparse._ActionsContainer", help: str, required: bool = False) -> None:
    parser.add_argument("--data", nargs="+", action="extend", required=required, metavar="SOURCE", help=help)


def crowd(parser: argparse.ArgumentParser) -> None:
    help = f"the memory of a volunteer's card; it is an error if the run doesn't fit (default: {USUAL_GPU_GB})"
    parser.add_argument("--gpu-gb", type=at_least(1, float), metavar="GB", help=help)
    help = "what such a card sustains in training, about half of its 16-bit peak (default: %(default)s)"
    parser.add_argument("--gpu-tflops", type=at_least(1, float), default=USUAL_GPU_TFLOPS, metavar="N", help=help)
    help = "how many train at a time (default: one for each path)"
    parser.add_argument("--volunteers", type=at_least(1, int), metavar="N", help=help)
    help = "the upload of a volunteer's link (default: %(default)s)"
    parser.add_argument("--upload-mbit", type=at_least(1, float), default=HOME_UPLOAD_MBIT, metavar="MBIT", help=help)


def overrides(parser: argparse.ArgumentParser, help: str = "change one setting") -> None:
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=help)


def device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cuda, cuda:N, mps or cpu (default: the best there is)")


def devices(parser: argparse.ArgumentParser) -> None:
    help = "cuda, cuda:N, mps or cpu; or several cards, as cuda:0,cuda:1 or all (default: the best one there is)"
    parser.add_argument("--device", default="auto", help=help)


def generating(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `generate` and `chat` share."""
    parser.add_argument("--tokens", type=at_least(1, int), metavar="N", help="(default: 64, or 512 for an answer)")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    for flag, kind, default, help in [
        ("--temperature", at_least(0, float), 1.0, "0 always takes the likeliest token"),
        ("--top-k", at_least(0, int), 40, "draw from so many tokens; 0 is all"),
        ("--top-p", at_least(0, float), 1.0, "draw from the likeliest tokens that have this probability together"),
        ("--repetition-penalty", at_least(1, float), 1.0, "make tokens that have come before less likely"),
        ("--seed", at_least(0, int), 0, "the same one gives the same text"),
    ]:
        parser.add_argument(flag, type=kind, default=default, metavar="N", help=f"{help} (default: %(default)s)")
    parser.add_argument("--path", metavar="0,1", help="use this path, and not the router's choice")
    device(parser)


def serving(parser: argparse.ArgumentParser) -> None:
    usual, help = serving_defaults, "where to listen; any but loopback needs a key (default: %(default)s)"
    parser.add_argument("--host", default=usual.HOST, metavar="ADDRESS", help=help)
    for flag, kind, default, metavar, help in [
        ("--port", at_least(0, int), usual.PORT, "N", "0 is any that is free"),
        ("--max-tokens", at_least(1, int), usual.MAX_TOKENS, "N", "the longest reply"),
        ("--max-queue", at_least(0, int), usual.MAX_QUEUE, "N", "how many requests may wait"),
        ("--cache-gb", at_least(0, float), usual.CACHE_GB, "GB", "RAM for the weights of recent paths"),
        ("--refresh", at_least(1, float), usual.REFRESH_SECONDS, "SECONDS", "between two looks at the run"),
    ]:
        parser.add_argument(flag, type=kind, default=default, metavar=metavar, help=f"{help} (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help="what clients must give; DIPACO_API_KEY hides it from `ps`")
    peers(parser, required=False)
    invitation(parser)
    mirrors(parser)
    device(parser)


def json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def peers(parser: argparse.ArgumentParser, required: bool = True) -> None:
    _addresses(parser, "addresses of nodes in the swarm, whole, as `bootstrap` prints them")
    parser.set_defaults(needs_peers=required)  # not argparse's to check, as they may come from elsewhere
    parser.add_argument("--run", type=run_id, metavar="ID", help="refuse any run whose id starts otherwise")


def own_swarm(parser: argparse.ArgumentParser, may_be_offline: bool = True) -> None:
    """Add the flags with which an organiser's command finds the run's swarm."""
    either = parser.add_mutually_exclusive_group()
    _addresses(either, "nodes of the run's swarm (default: the addresses that `bootstrap` last printed)")
    if may_be_offline:
        either.add_argument("--offline", action="store_true", help="go by the folder alone, and only save it there")
    state_dir(parser, "bootstrap")


def state_dir(parser: argparse.ArgumentParser, command: str) -> None:
    default, help = platformdirs.user_data_path("dipaco") / command, f"where `{command}` keeps its key and files"
    parser.add_argument("--state-dir", type=Path, default=default, metavar="DIR", help=f"{help} (default: %(default)s)")


def listening(parser: argparse.ArgumentParser, port: int) -> None:
    add = partial(parser.add_argument, nargs="+", type=words, action=Listed, metavar="MADDR")
    host = f"/ip4/0.0.0.0/tcp/{port}"
    add("--host-maddrs", default=[host], help=f"where to listen (default: {host})")
    add("--announce-maddrs", default=[], help="where others reach it, if elsewhere")


def invitation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--invitation", metavar="WORD", help="for an invited run: the last word of the organiser's line"
    )


def new_ticket(parser: argparse.ArgumentParser) -> None:
    help = "make a new ticket and print the line that has it; the nodes that are in the run stay"
    parser.add_argument("--replace-ticket", action="store_true", help=help)
    parser.add_argument("--evict", action="store_true", help="with --replace-ticket: they need the new line too")


def expose_text(parser: argparse.ArgumentParser) -> None:
    help = "let whoever can read the mirror have the text of a run that isn't open"
    parser.add_argument("--expose-text", action="store_true", help=help)


def _addresses(parser: "argparse._ActionsContainer", help: str) -> None:
    parser.add_argument(
        "--initial-peers", nargs="+", type=words, action=Extended, default=[], metavar="ADDR", help=help
    )


def node(parser: argparse.ArgumentParser, name: str, port: int, keep_gb: int) -> None:
    """Add the flags that `join` and `bootstrap` share."""
    add = parser.add_argument
    state_dir(parser, name)
    add("--identity-path", type=Path, metavar="FILE", help="this node's key (default: in the state folder)")
    listening(parser, port)
    add("--upnp", action="store_true", help="ask the router to open a port")
    help = "disk for what it keeps for others, and for data that it has used (default: %(default)s)"
    add("--keep-gb", type=at_least(0, float), default=keep_gb, metavar="GB", help=help)
    help = "refuse a run that needs more memory (default: all that this machine has)"
    add("--max-memory-gb", type=at_least(0, float), metavar="GB", help=help)
    for way, verb in (("upload", "send"), ("download", "receive")):
        help = f"{verb} at most so many megabits a second, with what it relays for others (default: no cap)"
        add(f"--max-{way}-mbit", type=at_least(1, float), default=math.inf, metavar="MBIT", help=help)
    mirrors(parser)
    add("--metrics", type=endpoint, metavar="[HOST:]PORT", help="serve Prometheus metrics; on loopback with no HOST")
    help = "lines of text or of JSON; `auto` gives a volunteer on a terminal a live screen (default: auto)"
    add("--log-format", choices=["auto", "plain", "json"], default="auto", help=help)


def mirrors(parser: argparse.ArgumentParser) -> None:
    for flag, help in [
        ("--mirror", "also fetch the run's files from here, where `publish` put them"),
        ("--allow-mirror", "use the run's own mirrors at this URL or host, even at a private address"),
    ]:
        parser.add_argument(flag, nargs="+", type=urls, action=Extended, default=[], metavar="URL", help=help)


def reports(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tensorboard", type=Path, metavar="DIR", help="write the loss curves for TensorBoard")
    parser.add_argument("--wandb", metavar="PROJECT", help="send the loss curves to Weights & Biases")
