"""The entry point: parse, run one command, and turn any expected failure into one message."""

import importlib
import io
import os
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from typing import NoReturn

from dipaco.cli.defaults import parse
from dipaco.cli.logs import say_last, set_up_logs
from dipaco.cli.parser import UsageError
from dipaco.run.errors import explain, first_cause

FAILED = 1
MALFORMED = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale such as Latin-1 lacks most characters
        sys.stdout.reconfigure(errors="replace")
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(MALFORMED)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    set_up_logs(arguments)
    code = _run(arguments)
    if arguments.exit_at_once:  # a normal exit would wait for threads; all on disk is whole
        sys.stderr.flush()
        os._exit(code)
    sys.exit(code)


def _run(arguments: Namespace) -> int:
    try:
        # Imported only now, so that --help and a mistyped flag don't wait for torch.
        module, function = arguments.handler
        getattr(importlib.import_module(f"dipaco.cli.{module}"), function)(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        say_last(arguments, arguments.stopped, failed=False)
        arguments.exit_at_once |= arguments.command in ("join", "bootstrap", "pull")
        return 0 if arguments.command in ("bootstrap", "dashboard") else INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except Exception as error:
        if arguments.debug and not arguments.exit_at_once:
            raise
        text = traceback.format_exc() if arguments.debug else f"error: {explain(first_cause(error))}"
        say_last(arguments, text, failed=True)
        return FAILED
    return 0
