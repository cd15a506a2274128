"""The entry point: parse, run one command, and turn any expected failure into one message."""

import importlib
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from dipaco.cli.parser import build_parser
from dipaco.run.errors import DipacoError, Missing, first_cause

FAILED = 1
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = build_parser().parse_args(argv)
    _set_up_output(arguments.debug)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # Imported only now, so that --help and a mistyped flag don't wait for torch.
        module, function = arguments.handler
        getattr(importlib.import_module(f"dipaco.cli.{module}"), function)(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(arguments.stopped, file=sys.stderr, flush=True)
        code = 0 if arguments.command in ("bootstrap", "dashboard") else INTERRUPTED
        if arguments.command in ("join", "bootstrap", "pull"):
            os._exit(code)  # a normal exit would wait for their threads; all on disk is whole
        sys.exit(code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        if arguments.debug:
            raise
        print(f"error: {_explain(first_cause(error))}", file=sys.stderr)
        sys.exit(FAILED)
    sys.exit(0)


def _explain(error: BaseException) -> str:
    if isinstance(error, Missing):
        return f"{error}. Run `dipaco-peer pull` on the folder again, or restore the file from a copy."
    if isinstance(error, DipacoError):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        where = f"{error.filename}: " if error.filename else ""
        return f"{where}{error.strerror}. Check the path, its permissions and the free space, then try again."
    return f"{type(error).__name__}: {error}. This is a bug; run again with --debug and report what it prints."


def _set_up_output(debug: bool) -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "warning" if debug else "error")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    ours = logging.getLogger("dipaco")
    ours.handlers = [handler]
    ours.setLevel(logging.DEBUG if debug else logging.INFO)
    ours.propagate = False
    logging.getLogger().addHandler(handler if debug else logging.NullHandler())
    logging.captureWarnings(True)
