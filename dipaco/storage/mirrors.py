"""Fetches the run's files from mirrors, or from peers where those fail, and tracks which mirrors work."""

import asyncio
import logging
import math
import shlex
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from itertools import islice
from pathlib import Path
from typing import Any

from dipaco.dht.throttle import Throttle
from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.run.folder import BLOBS, RunFolder
from dipaco.run.mirror_urls import overflow_name, permits
from dipaco.run.store import CHUNK_BYTES, Blob, hash_chunks, read_chunks, resume_at
from dipaco.storage.mirror_errors import NO_MIRROR_WORKS, MirrorFailed, MirrorRefusal, NotAllowed, TooSlow, WrongFile
from dipaco.storage.s3_links import OwnAccount, anonymous_link, custom_endpoint, is_region

logger = logging.getLogger(__name__)
STRIKES = 3  # failures in a row, after which a mirror no longer counts as a source
TRIED_BEFORE_PEERS = 2
FIRST_PAUSE_SECONDS = 1
LONGEST_PAUSE_SECONDS = 600
LONGEST_PAUSE_IN_NEED_SECONDS = 20  # when no peer gives the file
LEAST_RATE_BESIDE_PEERS = 100_000  # bytes a second
LEAST_RATE_ALONE = 8_000
RESUMED_FROM_BYTES = 64_000_000  # a smaller file starts over, so that one mirror isn't blamed for another's bytes
LINK_SECONDS = 15
CHECK_EVERY_ROUNDS = 10
REPEAT_AFTER_SECONDS = 600


@dataclass(frozen=True)
class MirrorChoices:
    """The user's flags: mirrors besides the run's, and the URLs and hosts at which the run's are trusted."""

    given: tuple[str, ...] = ()
    allowed: tuple[str, ...] = ()
    throttle: Throttle = field(default_factory=Throttle)

    def trusts(self, url: str) -> bool:
        endpoint = custom_endpoint() if url.startswith("s3://") else None
        return url in self.given or any(
            permits(each, url) or (endpoint and permits(each, endpoint)) for each in self.allowed
        )


@dataclass
class _Mirror:
    url: str
    failures: int = 0  # in a row
    failure: MirrorFailed | None = None
    failed_at: float = -math.inf
    gave_data_at: float = -math.inf
    region: str | None = None
    overflowed: bool = False  # the last file that it gave was in its overflow, so the next probably is
    told_at: dict[type[MirrorFailed], float] = field(default_factory=dict)
    told_paused: bool = False

    def has_rested(self, longest: float = LONGEST_PAUSE_SECONDS) -> bool:
        """Return whether its pause is over. That doubles with each failure in a row."""
        pause = FIRST_PAUSE_SECONDS * 2 ** min(self.failures - 1, 20)
        return not self.failures or time.monotonic() >= self.failed_at + min(pause, longest)


class Mirrors:
    def __init__(self, folder: RunFolder, choices: MirrorChoices, downloads: Downloads, place: str = BLOBS) -> None:
        self._place = place  # the mirror's folder for the files that this fetches
        self._file_failed_at: dict[str, float] = {}
        self._folder = folder
        self._choices = choices
        self._downloads = downloads
        self._known: dict[str, _Mirror] = {}
        self._account = OwnAccount()
        self._checking: set[str] = set()

    @property
    def exist(self) -> bool:
        return bool(self._choices.given or self._folder.policy.mirrors)

    @property
    def usable(self) -> bool:
        """Whether some mirror works, or hasn't yet shown that it doesn't."""
        return any(each.failures < STRIKES for each in self._all())

    @property
    def serve_everyone(self) -> bool:
        """Whether a mirror that the run names is usable. Other nodes never learn of the user's own."""
        return any(each.failures < STRIKES and each.url in self._folder.policy.mirrors for each in self._all())

    @property
    def proven(self) -> bool:
        """Whether some mirror has lately given a token file, and hasn't failed since."""
        return any(self._is_proven(each, 2 * CHECK_EVERY_ROUNDS) for each in self._all())

    @property
    def failed_files(self) -> set[str]:
        """The files that a mirror lately didn't give, and none has since. One that peers gave isn't asked for again."""
        since = time.monotonic() - CHECK_EVERY_ROUNDS * self._folder.config.training.round_seconds
        self._file_failed_at = {name: at for name, at in self._file_failed_at.items() if at > since}
        return set(self._file_failed_at)

    @property
    def trouble(self) -> str | None:
        """The latest failure that isn't over, in words that others may be told."""
        latest = max(self._all(), key=lambda each: (bool(each.failure), each.failed_at), default=None)
        if not latest or not latest.failure:
            return None
        # The user's own URL is nobody else's business.
        name = f"Mirror {latest.url}" if latest.url in self._folder.policy.mirrors else "A mirror of this node's own"
        flag = " It needs --allow-mirror." if isinstance(latest.failure, NotAllowed) else ""
        text = f"{name} is paused, as {latest.failure.reason}.{flag}"
        return text if self.usable else f"{NO_MIRROR_WORKS} {text}"

    async def fetch(self, blob: Blob, from_peers: Callable[[], Awaitable[None]], peers_have_it: bool) -> None:
        """Store a file that the manifest names. Raises `PeerFailed` if nobody gives it."""
        mirrors = sorted(self._all(), key=lambda each: each.failures)
        first = [each for each in mirrors if each.failures < STRIKES and each.has_rested()][:TRIED_BEFORE_PEERS]
        for mirror in first:
            if await self._try(mirror, blob, LEAST_RATE_BESIDE_PEERS if peers_have_it else LEAST_RATE_ALONE):
                return
        try:
            await from_peers()
        except PeerFailed as error:
            for mirror in mirrors:
                if mirror in first:
                    due = peers_have_it and isinstance(mirror.failure, TooSlow)  # it was hurried
                else:  # one bad file mustn't hold up the others
                    worth_asking = mirror.failures < STRIKES and blob.id not in self.failed_files
                    due = worth_asking or mirror.has_rested(LONGEST_PAUSE_IN_NEED_SECONDS)
                if due and await self._try(mirror, blob, LEAST_RATE_ALONE):
                    return
            if failed := next((each for each in mirrors if each.failure), None):
                raise PeerFailed(f"{error}; nor from mirror {failed.url}, as {failed.failure}") from None
            raise

    def checks(self, pick: Callable[[], Blob], for_proof: bool) -> list[Coroutine[Any, Any, None]]:
        """Return the test reads that are due: of mirrors that failed, and of one more if none is known to work."""
        mirrors = self._all()
        doubtful = [each for each in mirrors if each.failures and each.has_rested()]
        if for_proof and not any(self._is_proven(each, CHECK_EVERY_ROUNDS) for each in mirrors):
            doubtful += [each for each in mirrors if not each.failures][:1]
        due = [each for each in doubtful if each.url not in self._checking]
        self._checking.update(each.url for each in due)
        return [self._check(each, pick()) for each in due]

    def _all(self) -> list[_Mirror]:
        urls = dict.fromkeys([*self._choices.given, *self._folder.policy.mirrors])
        return [self._known.setdefault(url, _Mirror(url)) for url in urls]

    def _is_proven(self, mirror: _Mirror, rounds: int) -> bool:
        since = time.monotonic() - rounds * self._folder.config.training.round_seconds
        return mirror.gave_data_at > max(since, mirror.failed_at)

    async def _check(self, mirror: _Mirror, blob: Blob) -> None:
        with suppress(MirrorFailed), self._keeping_score(mirror, blob):
            await self._read(mirror, blob, LEAST_RATE_ALONE, lambda chunk: None)
        self._checking.discard(mirror.url)

    async def _try(self, mirror: _Mirror, blob: Blob, least_rate: float) -> bool:
        with suppress(MirrorFailed):
            await self._downloads.fetch_with(blob, partial(self._download, mirror, blob, least_rate))
            return True
        return False

    async def _download(self, mirror: _Mirror, blob: Blob, least_rate: float, unfinished: Path) -> None:
        """Download into the unfinished file. After a break it stays, as a download from peers keeps its good chunks."""
        unfinished.parent.mkdir(parents=True, exist_ok=True)
        unfinished.touch()
        start = resume_at(unfinished, blob) if blob.size >= RESUMED_FROM_BYTES else 0
        chunks = islice(read_chunks(unfinished), start // CHUNK_BYTES)
        resumed = await asyncio.to_thread(hash_chunks, chunks) if start else b""
        with self._keeping_score(mirror, blob):
            try:
                with unfinished.open("r+b") as file:
                    file.seek(start)
                    await self._read(mirror, blob, least_rate, file.write, resumed)
                    file.truncate()
            except MirrorFailed as error:
                if isinstance(error, WrongFile) or not unfinished.stat().st_size:
                    unfinished.unlink()
                raise

    async def _read(
        self, mirror: _Mirror, blob: Blob, least_rate: float, write: Callable[[bytes], object], resumed: bytes = b""
    ) -> None:
        """Read a blob. After a refusal, try once more in the overflow folder, or in the region that S3 names."""
        from dipaco.storage.mirror_download import MirrorDownload  # a node without mirrors never loads aiohttp

        async def read(overflowed: bool, region: str | None) -> None:
            name = f"{self._place}/{blob.id}"
            link = await self._link(mirror, overflow_name(name) if overflowed else name, region)
            permissions = self._choices.allowed
            if self._choices.trusts(mirror.url):  # its own server only, not wherever that redirects
                permissions += ("/".join(link.split("/")[:3]),)
            await MirrorDownload(blob, least_rate, permissions, write, self._choices.throttle, resumed).run(link)
            mirror.overflowed = overflowed

        overflowed, region = mirror.overflowed, mirror.region  # another read may change them meanwhile
        try:
            await read(overflowed, region)
        except MirrorRefusal as refusal:
            if not mirror.url.startswith("s3://") and refusal.status == HTTPStatus.NOT_FOUND:
                await read(not overflowed, region)
            elif mirror.url.startswith("s3://") and refusal.region != region and is_region(refusal.region or ""):
                mirror.region = refusal.region
                await read(overflowed, refusal.region)
            else:
                raise

    async def _link(self, mirror: _Mirror, name: str, region: str | None) -> str:
        url = f"{mirror.url}/{name}"
        if not url.startswith("s3://"):
            return url
        if not self._choices.trusts(mirror.url):
            return anonymous_link(url, region)
        try:
            async with asyncio.timeout(LINK_SECONDS):
                return await asyncio.to_thread(self._account.link, url, region)
        except TimeoutError:
            raise MirrorFailed("this machine's AWS credentials took too long to find") from None

    @contextmanager
    def _keeping_score(self, mirror: _Mirror, blob: Blob) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        except MirrorFailed as error:
            self._file_failed_at[blob.id] = time.monotonic()
            if mirror.failed_at <= started:  # reads that were under way together fail as one
                self._note_failure(mirror, error)
            raise
        self._file_failed_at.pop(blob.id, None)
        if blob not in self._folder.policy.manifests[-1].common_files():
            mirror.gave_data_at = time.monotonic()
        if mirror.told_paused:
            logger.info("Mirror %s works again.", mirror.url)
        mirror.failures, mirror.failure, mirror.told_paused = 0, None, False

    def _note_failure(self, mirror: _Mirror, error: MirrorFailed) -> None:
        if time.monotonic() > mirror.told_at.get(type(error), -math.inf) + REPEAT_AFTER_SECONDS:
            mirror.told_at[type(error)], mirror.told_paused = time.monotonic(), True
            logger.warning("Mirror %s is paused, as %s. %s", mirror.url, error, self._remedy(mirror, error))
        mirror.failures = max(mirror.failures + 1, STRIKES if isinstance(error, NotAllowed) else 0)
        mirror.failure, mirror.failed_at = error, time.monotonic()

    def _remedy(self, mirror: _Mirror, error: MirrorFailed) -> str:
        if isinstance(error, NotAllowed):
            itself = permits(error.origin, mirror.url)
            return f"If you trust it, add: --allow-mirror {shlex.quote(mirror.url if itself else error.origin)}"
        if mirror.url.startswith("s3://") and not self._choices.trusts(mirror.url):
            return f"To read it with this machine's AWS settings and credentials, add: --allow-mirror {mirror.url}"
        return "Files come from peers until it works again."
