"""The child processes of `demo`. None outlives it, however it ends."""

import asyncio
import json
import subprocess
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dipaco.run.errors import DipacoError

STOP_SECONDS = 10


@dataclass(frozen=True)
class Child:
    name: str
    process: asyncio.subprocess.Process
    log: Path  # its stderr, as `--log-format json` writes it

    def failure(self) -> DipacoError:
        """Return the error to raise for a child that has exited early."""
        lines = self.log.read_text(errors="replace").strip().splitlines()
        last = _message_in(lines[-1]).removeprefix("error: ") if lines else ""
        return DipacoError(f"The demo's {self.name} stopped early. Its last words: {last}")


@asynccontextmanager
async def running(name: str, command: Sequence[str], environment: Mapping[str, str], log: Path) -> AsyncIterator[Child]:
    """Run a command until the block ends. Then ask it to stop, and kill it if it doesn't."""
    with log.open("wb") as errors:
        process = await asyncio.create_subprocess_exec(
            *command, env=dict(environment), stdout=subprocess.PIPE, stderr=errors
        )
    try:
        with _killed_if_we_are(process.pid):
            try:
                yield Child(name, process, log)
            finally:
                with suppress(ProcessLookupError, TimeoutError):
                    process.terminate()
                    async with asyncio.timeout(STOP_SECONDS):
                        await process.wait()
    finally:  # also after a Ctrl-C during that wait
        with suppress(ProcessLookupError):
            process.kill()
        await process.wait()


@contextmanager
def _killed_if_we_are(pid: int) -> Iterator[None]:
    """SIGKILL runs no clean-up of ours, but it closes our end of a pipe, on which a shell waits."""
    script = f"read _; kill -KILL {pid}"
    with subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as guard:
        try:
            yield
        finally:
            guard.kill()


def _message_in(line: str) -> str:
    try:
        return str(json.loads(line)["message"])
    except (ValueError, TypeError, KeyError):  # the interpreter's or a native library's own words
        return line
