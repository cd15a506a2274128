"""Fills in flags that aren't typed: from the environment or, for a bare `join`, from the last `join`."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from dipaco.cli.parser import UsageError, build_parser, commands_of
from dipaco.run.errors import hiding_tickets

FROM_ENVIRONMENT = (
    *("--initial-peers", "--invitation", "--state-dir", "--device", "--name", "--hours"),
    *("--max-upload-mbit", "--max-download-mbit", "--max-disk-gb", "--max-gpu-gb", "--metrics", "--log-format"),
    "--api-key",
)
NOT_REMEMBERED = ("--state-dir", "--debug", "--log-format", "--invitation")  # the last is saved with its run
Flags = dict[str, list[str]]
"""For each flag, all of its words."""


def variable_of(flag: str) -> str:
    """Return the environment variable for a flag."""
    return "DIPACO_" + flag.removeprefix("--").upper().replace("-", "_")


def parse(typed: Sequence[str]) -> Namespace:
    """Parse a command line. The result's `words` are the whole line, with all that was filled in."""
    parser = build_parser()
    arguments = _parsed(parser, list(typed) or ["--help"])
    for flag in _open_to_environment(parser, arguments):
        if value := os.environ.get(variable_of(flag), "").strip():
            words = [arguments.command, f"{flag}={value}", *arguments.words[1:]]
            arguments = _parsed(parser, words, f"{variable_of(flag)} gives ")
    if arguments.command == "join" and not arguments.initial_peers:
        from dipaco.storage.state_dir import StateDir  # here, so that --help stays quick

        given, last = _flags_in(arguments.words), StateDir(arguments.state_dir, None).last_join()
        filled = [word for flag, words in last.items() if flag not in given for word in words]
        arguments = _parsed(parser, [*arguments.words, *filled], "The last `join` gives ")
    if arguments.needs_peers and not arguments.initial_peers:
        cause = f"{arguments.state_dir} has no run to go back to, so give" if arguments.command == "join" else "Give"
        raise UsageError(f"{cause} --initial-peers ADDR, from the line that the run's organiser hands out.")
    return arguments


def to_remember(arguments: Namespace, run: str) -> Flags:
    """Return the flags to save for a bare `join`. They name the run, so that it never joins another at that address."""
    flags = {flag: words for flag, words in _flags_in(arguments.words).items() if flag not in NOT_REMEMBERED}
    files = {"--identity-path": arguments.identity_path, "--owner-key": arguments.owner_key}
    flags |= {flag: [f"{flag}={file.absolute()}"] for flag, file in files.items() if flag in flags}
    return flags | {"--run": ["--run", run]}


def _parsed(parser: ArgumentParser, words: list[str], origin: str = "") -> Namespace:
    start = Namespace(words=words, exit_at_once=False, ends_quietly=False, needs_peers=False, log_format="auto")
    try:
        return parser.parse_args(words, start)
    except UsageError as error:
        raise UsageError(hiding_tickets(f"{origin}{error}")) from None


def _open_to_environment(parser: ArgumentParser, arguments: Namespace) -> list[str]:
    """Return the flags of this command that weren't typed, and that the environment may give."""
    taken, closed = commands_of(parser)[arguments.command]._option_string_actions, set(_flags_in(arguments.words))
    if "--offline" in closed or (arguments.command == "status" and arguments.dir):
        closed.add("--initial-peers")
    if arguments.command == "serve" and not arguments.initial_peers:  # only a typed flag makes it write to its folder
        closed |= {"--initial-peers", "--invitation"}
    return [flag for flag in FROM_ENVIRONMENT if flag in taken and flag not in closed]


def _flags_in(words: Sequence[str]) -> Flags:
    flags, current = Flags(), list[str]()
    for word in words:
        if word.startswith("--"):
            current = flags.setdefault(word.partition("=")[0], [])
        current.append(word)
    return flags
