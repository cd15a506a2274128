"""Renders a chat template, which may be a stranger's, in a process of its own that runs this file.

Jinja's sandbox keeps a template from running code, but not from looping or from building a huge string. Only the
system's limits on a process stop every way of doing that. The process starts quickly, as it imports nothing of ours.
"""

import json
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress
from datetime import datetime
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_MEMORY_BYTES = 1 << 30
# Processor time. Each conversation adds to an allowance, so a template can't be slow on all of them either.
SPARE_SECONDS, SECONDS_EACH, SECONDS_PER_BYTE = 2.0, 0.02, 2e-6
MAX_ADDED_CHARACTERS, MAX_GROWTH = 20_000, 4  # of the output, against the conversation as JSON
TODAY = datetime(2024, 7, 26)  # so that results repeat. Llama 3's templates take this day where there is no clock


class Refused(Exception):
    """The template raised an error for this conversation."""


class OverLimit(Exception):
    """The template took too much. The message says of what."""


class TemplateProcess:
    """Renders named templates. Threads may share it."""

    def __init__(self, templates: dict[str, str]) -> None:
        command, pipe = [sys.executable, "-P", __file__], subprocess.PIPE
        # In a session of its own, Ctrl-C doesn't reach it. It ends when its input does.
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._turn = threading.Lock()
        weakref.finalize(self, _stop, self._process)
        self._ask(templates)

    def render(self, name: str, variables: dict[str, Any]) -> str:
        return self._ask([name, variables])

    def _ask(self, request: object) -> str:
        assert self._process.stdin and self._process.stdout
        with self._turn:
            with suppress(BrokenPipeError):
                self._process.stdin.write(json.dumps(request).encode() + b"\n")
                self._process.stdin.flush()
            line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            timed_out = self._process.wait() == -signal.SIGPROF
            raise OverLimit("takes too long" if timed_out else "ends the process that renders it")
        outcome, text = json.loads(line)
        if outcome != "text":
            raise (Refused if outcome == "refused" else OverLimit)(text)
        return str(text)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:  # which closes the pipes, and waits
        process.kill()


class _Generation(Extension):
    """Accepts the `generation` blocks of `transformers`, which change no text."""

    tags = {"generation"}  # noqa: RUF012 - as the base class has it

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@cache
def _compiled(source: str) -> jinja2.Template:
    """Compile a template as `transformers` does, but with no clock and no randomness."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: TODAY.strftime(form))
    del sandbox.filters["random"], sandbox.globals["lipsum"]
    return sandbox.from_string(source)


def _rendered(source: str, variables: dict[str, Any], most: int) -> tuple[str, str]:
    try:
        text = _compiled(source).render(variables)
        text.encode()  # it may have made half a character
    except MemoryError:
        return "limit", f"takes over {MAX_MEMORY_BYTES >> 20:,} MiB of memory"
    except Exception as error:  # a template can cause any kind
        return "refused", str(error)[:300]
    return ("text", text) if len(text) <= most else ("limit", f"writes over {most:,} characters for a conversation")


def _serve() -> None:
    if sys.platform == "linux":  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    templates, seconds = json.loads(sys.stdin.buffer.readline()), SPARE_SECONDS
    print(json.dumps(["text", ""]), flush=True)
    for line in sys.stdin.buffer:
        name, variables = json.loads(line)
        # The signal has no handler, so it ends the process even inside one long operation.
        signal.setitimer(signal.ITIMER_PROF, min(seconds, SPARE_SECONDS) + SECONDS_EACH + SECONDS_PER_BYTE * len(line))
        answer = _rendered(templates[name], variables, MAX_ADDED_CHARACTERS + MAX_GROWTH * len(line))
        seconds, _ = signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # ends quietly if its parent has gone
    _serve()
