"""`join --data`: has a child process tokenize and route the volunteer's files, and checks what it hands back.

The tokenizer, the chat template and the router are a stranger's, so the node never runs them. What goes wrong here
may quote a file, and so is only ever logged: it must not become a notice or an activity, which peers see.
"""

import asyncio
import logging
import math
import os
import shutil
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from dipaco.data.own_text import LEAST_DOCUMENTS, OwnText, Tokenized, TokenizeReport, TokenizeRequest, open_own
from dipaco.dht.wire import PeerFailed
from dipaco.peer.node import Node
from dipaco.peer.peer_table import heartbeat_seconds
from dipaco.peer.resources import ResourceLimits
from dipaco.run.base_cache import CACHE_VARIABLE
from dipaco.run.config import Config
from dipaco.run.errors import DipacoError, Invalid, Missing, plain
from dipaco.run.files import move_into_place, write_atomically
from dipaco.run.folder import RunFolder
from dipaco.run.manifest import MAX_INDEX_BYTES, Manifest
from dipaco.run.phase import Phase
from dipaco.run.schema import hash_of
from dipaco.run.store import Blob, Store

logger = logging.getLogger(__name__)
COMMAND = (sys.executable, "-P", "-m", "dipaco.workflows.tokenize_own")
MEMORY_BYTES = 4_000_000_000
MEMORY_PER_PARAMETER = 12  # on top, if the router reads the model
BATCH_SECONDS = 600  # for 100,000 characters, or one longer document
TOTAL_SECONDS = 12 * 3600
REPORT_EVERY_SECONDS = 10
THREADS = 4
PASSED_ON = (  # no token, invitation or proxy
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LANG", "LC_ALL", "LC_CTYPE"),
    *("HOME", "TMPDIR", "XDG_CACHE_HOME", CACHE_VARIABLE),
)
_SUSPECT = "Unless a record of yours is huge, the run's tokenizer, template or router is faulty or hostile"


class OwnData:
    """The files that --data names. It outlasts the node's restarts."""

    def __init__(self, names: Sequence[str], settings: Sequence[str], state: Path) -> None:
        self.names = list(names)
        self._settings = tuple(settings)
        self._folder = state / "own-text"
        self._listing = ""
        self._text: OwnText | None = None
        self._origin: str | None = None  # of the last attempt

    def open_for(self, run: str, config: Config) -> None:
        """Refuse a run that takes no own text, and only then list the files. `names` are absolute from here on."""
        if not config.data.allow_local:
            raise DipacoError(
                f"Run {run[:12]} trains only on its organiser's text, so --data can't be used, and nothing of it was "
                "read. Join without --data, or ask the organiser for a run with data.allow_local=true."
            )
        sources = open_own(self.names, self._settings, config).sources
        self.names = sources.pinned
        self._listing = hash_of(*((part.name, part.size, part.modified_ns) for part in sources.parts))

    async def text_for(self, node: Node, limits: ResourceLimits) -> OwnText | None:
        """Return the text as this phase's router divides it.

        At first a failure stops the volunteer. After a reshard it goes on with the public sample: its owner may be
        away, and by leaving it would answer a question that the organiser had put with that router.
        """
        folder, first = node.context.folder, self._origin is None
        origin = hash_of(self._listing, self._settings, folder.manifest.router.id, folder.config.router)
        if origin != self._origin:
            try:
                self._text = await self._prepare(node, origin, limits)
            except DipacoError as error:
                if first:
                    raise
                self._text = None
                logger.warning("%s Until you join again, only the run's public sample is read.", error)
            self._origin = origin
        return self._text

    async def _prepare(self, node: Node, origin: str, limits: ResourceLimits) -> OwnText:
        folder, disk_bytes = node.context.folder, limits.disk_bytes
        path, config = self._folder / folder.id[:32], folder.manifest.config
        self._folder.mkdir(mode=0o700, exist_ok=True)
        tokenized = await asyncio.to_thread(OwnText.stored, path, origin, config, disk_bytes)
        if tokenized is None:
            if _reads_model(config):
                await _wait_for_base(node)
            node.heartbeat.presence.activity = "preparing its data"
            await _fetch(node, _files_needed(folder.manifest))
            await asyncio.to_thread(OwnText.clear, path)
            request = TokenizeRequest(
                run_folder=_quoted(folder.path.absolute()),
                revision=folder.phase.revision,
                out=_quoted(path.absolute() / "scratch"),
                sources=tuple(map(_quoted, self.names)),
                settings=self._settings,
                memory_bytes=_memory_for(config, limits),
                disk_bytes=int(min(disk_bytes, 2**62)),
            )
            logger.info("Tokenizing your text, in a process of its own.")
            try:
                await tokenize(request)
                tokenized = await asyncio.to_thread(_accept, path, origin, folder, disk_bytes)
            finally:
                shutil.rmtree(path / "scratch", ignore_errors=True)
        for note in tokenized.notes:
            logger.info("%s", plain(note, 2000))
        text = OwnText(path, tokenized, config)
        _describe(text, folder.phase)
        return text


async def tokenize(request: TokenizeRequest) -> None:
    """Run the child process to its end, or raise with the reason. It never outlives this call."""
    environment = {name: os.environ[name] for name in PASSED_ON if name in os.environ}
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), str(THREADS))
    pipe, nowhere = asyncio.subprocess.PIPE, asyncio.subprocess.DEVNULL
    child = await asyncio.create_subprocess_exec(
        *COMMAND,
        stdin=pipe,
        stdout=pipe,
        stderr=None if logger.isEnabledFor(logging.DEBUG) else nowhere,
        env=environment | {"HF_HUB_OFFLINE": "1"},
        start_new_session=True,  # so that Ctrl-C reaches the node alone
    )
    assert child.stdin and child.stdout
    try:
        with suppress(RuntimeError):  # from uvloop, if the child has died already; its status is reported below
            child.stdin.write(request.encode() + b"\n")
        async with asyncio.timeout(TOTAL_SECONDS):
            await _follow(child.stdout)
            code = await child.wait()
    except TimeoutError:
        raise DipacoError(
            f"Tokenizing --data took over {BATCH_SECONDS} s for one batch, or {TOTAL_SECONDS // 3600} hours in all. "
            f"{_SUSPECT}. Give less with --set data.max_documents=N, or join without --data."
        ) from None
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)  # with any that it has started
        child.stdin.close()
        await child.wait()
    if code:
        raise DipacoError(
            f"The process that tokenizes --data died (status {code}), perhaps at its limit of "
            f"{request.memory_bytes / 1e9:,.1f} GB of memory. {_SUSPECT}. Run again with --debug, or without --data."
        )


async def _follow(lines: asyncio.StreamReader) -> None:
    """Show the child's progress until it closes its output, and raise the error that it reports."""
    shown_at = time.monotonic()
    while True:
        try:
            async with asyncio.timeout(BATCH_SECONDS):
                if not (line := await lines.readline()):
                    return
            report = TokenizeReport.parse(line)
        except (ValueError, Invalid):  # a line over the reader's limit is a ValueError
            raise _unsound("it printed something else than a report") from None
        if report.error is not None:
            raise DipacoError(plain(report.error, 2000))
        if time.monotonic() > shown_at + REPORT_EVERY_SECONDS:
            shown_at = time.monotonic()
            logger.info("Tokenized %s documents so far.", f"{report.documents:,}")


def _accept(path: Path, origin: str, folder: RunFolder, disk_bytes: float) -> Tokenized:
    """Check the child's result, and move it into place."""
    scratch = Store(path / "scratch" / "blobs")
    try:
        with (path / "scratch" / "tokenized.json").open("rb") as file:
            tokenized = Tokenized.parse(file.read(MAX_INDEX_BYTES)).model_copy(update={"origin": origin})
        tokenized.check(scratch, folder.manifest.config, disk_bytes)
    except (FileNotFoundError, Invalid, Missing) as error:
        raise _unsound(str(error)) from None
    scratch.folder.mkdir(exist_ok=True)
    scratch.remove(scratch.unused(tokenized.index.files()))
    move_into_place(scratch.folder, path / "blobs")
    write_atomically(path / "tokenized.json", tokenized.encode())
    return tokenized


def _unsound(problem: str) -> DipacoError:
    return DipacoError(
        f"What the process that tokenizes --data handed back can't be used: {plain(problem)}. Check the disk and join "
        "again. If this recurs, distrust the run, and join without --data."
    )


def _describe(text: OwnText, phase: Phase) -> None:
    """Tell the user what will be read, or raise if that is nothing."""
    tokens = [text.tokens_of(phase, path) for path in range(phase.paths)]
    if not any(tokens):
        raise DipacoError(
            f"--data has too little text: one path of this run needs {LEAST_DOCUMENTS} documents and "
            f"{phase.config.step_tokens:,} tokens, and it has {sum(text.tokenized.documents):,} documents for all "
            f"{phase.paths:,}. Add text, or join without --data."
        )
    left = sum(count * max(0, text.most_epochs - text.epochs_of(phase, path)) for path, count in enumerate(tokens))
    where = f" for {sum(map(bool, tokens)):,} of the {phase.paths:,} paths" * (phase.paths > 1)
    logger.info(
        "Your text has %s tokens%s. With a limit of %s over it, that leaves %s to train on. It stays on this "
        "machine, but the weight changes that are sent can still reveal some of it.",
        f"{sum(tokens):,}",
        where,
        "one pass" if text.most_epochs == 1 else f"{text.most_epochs:g} passes",
        f"{math.floor(left):,}",
    )


def _reads_model(config: Config) -> bool:
    """Return whether routing needs the seed model."""
    return config.model.path_count > 1 and config.router.reads_model


def _memory_for(config: Config, limits: ResourceLimits) -> int:
    for_the_model = MEMORY_PER_PARAMETER * config.model.path_parameters * _reads_model(config)
    return int(max(MEMORY_BYTES, min(MEMORY_BYTES + for_the_model, limits.memory_bytes)))


def _files_needed(manifest: Manifest) -> list[Blob]:
    weights = manifest.initial_weights() if _reads_model(manifest.config) else []
    return [manifest.tokenizer, manifest.router, *weights]


async def _fetch(node: Node, files: Sequence[Blob]) -> None:
    """Get these files of the run, whole, however long it takes."""
    context, said = node.context, False
    for file in files:
        while True:
            try:
                await node.fetcher.fetch(file)
                await asyncio.to_thread(context.folder.store.chunk_hashes, file)
                break
            except (PeerFailed, Missing) as error:
                node.phase.raise_if_over()
                if not said:
                    said = True
                    logger.info("Waiting for the run's tokenizer and router: %s.", error)
                await asyncio.sleep(heartbeat_seconds(context.config))


async def _wait_for_base(node: Node) -> None:
    while node.fetcher.base and (obstacle := node.fetcher.base.obstacle()):
        if (activity := f"waiting: {obstacle}") != node.heartbeat.presence.activity:
            node.heartbeat.presence.activity = activity
            logger.info("Now %s.", activity)
        await asyncio.sleep(heartbeat_seconds(node.context.config))


def _quoted(path: str | Path) -> str:
    return quote(os.fsencode(path))
