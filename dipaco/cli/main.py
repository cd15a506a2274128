"""The entry point: parse, set up logging, run one command, and turn any expected failure into one message."""

import importlib
import io
import json
import logging
import os
import signal
import sys
import traceback
from argparse import Namespace
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NoReturn

from dipaco.cli.defaults import parse
from dipaco.cli.parser import UsageError
from dipaco.run.errors import explain, first_cause

logger = logging.getLogger("dipaco")
FAILED = 1
MALFORMED = 2
INTERRUPTED = 130


class _ToStderr(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time. A live screen replaces it, to keep lines above itself."""

    def emit(self, record: logging.LogRecord) -> None:
        try:
            sys.stderr.write(self.format(record) + "\n")
            sys.stderr.flush()
        except Exception:
            self.handleError(record)


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {"version": 1, "time": time, "level": record.levelname.lower(), "source": record.name}
        return json.dumps(fields | {"message": super().format(record)})


def set_up_logs(arguments: Namespace) -> None:
    debug, handler = arguments.debug, _ToStderr()
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "warning" if debug else "error")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "WARNING" if debug else "FATAL")
    as_text = logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S")
    handler.setFormatter(_AsJson() if arguments.log_format == "json" else as_text)
    logger.handlers = [handler]
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    logger.propagate = False
    logging.getLogger().addHandler(handler if debug else logging.NullHandler())
    logging.captureWarnings(True)


def say_last(arguments: Namespace, text: str, failed: bool) -> None:
    """Print a command's last message, in the chosen log format."""
    if arguments.ends_quietly:
        return
    if arguments.log_format == "json":
        logger.log(logging.ERROR if failed else logging.INFO, "%s", text)
    else:
        print(text, file=sys.stderr)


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
    """Run the command, and return its exit code."""
    try:
        # Imported only now, so that --help and a mistyped flag don't wait for torch.
        module, function = arguments.handler
        getattr(importlib.import_module(f"dipaco.cli.{module}"), function)(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        say_last(arguments, arguments.stopped, failed=False)
        arguments.exit_at_once |= arguments.command in ("join", "bootstrap", "pull")
        return 0 if arguments.command in ("bootstrap", "dashboard", "serve") else INTERRUPTED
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
