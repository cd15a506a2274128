"""A node's answers to other peers' requests."""

from collections.abc import Container, Mapping

from dipaco.averaging.log import Log
from dipaco.dht.requests import GetBlob, GetLog, GetTime, Hello, LogPage, PutHead, PutOffer, Request, Time, Welcome
from dipaco.dht.transfer import Uploads
from dipaco.dht.wire import Refused, Stream
from dipaco.peer.held import HeldModule
from dipaco.peer.host import Host
from dipaco.run.bundle import contributions_in, open_input
from dipaco.run.folder import RunFolder

PAGE_CHARACTERS = 500_000
OWN_PAYLOAD_UPLOADS = 16


class Server:
    def __init__(
        self, host: Host, folder: RunFolder, modules: Mapping[str, HeldModule], run_files: Container[str]
    ) -> None:
        self._clock = host.clock
        self._folder = folder
        self._modules = modules
        self._run_files = run_files
        self._uploads = Uploads(folder.store)

    async def __call__(self, peer: str, request: Request, stream: Stream) -> None:
        match request:
            case Hello():
                await stream.send(Welcome(manifest=self._folder.signed.text).encode())
            case GetTime():
                await stream.send(Time(time_ms=int(self._clock() * 1000)).encode())
            case GetLog():
                await stream.send(_page(self._held(request.module).holder.log, request.landmarks).encode())
            case GetBlob():
                await self._upload(request, stream)
            case PutOffer():
                offered = open_input(request.input)
                held = self._held(offered.body.module)
                merged = any(map(held.holder.log.has_merged, contributions_in(offered)))  # its sender will soon see
                if not merged and (reason := held.holder.offer(offered, peer)):
                    raise Refused(reason)
                held.poll()
                await stream.send()
            case PutHead(run=run) if run != self._folder.id:
                raise Refused("it is in another run")
            case PutHead():
                held = self._held(request.module)
                held.holder.hear(peer, request.head)
                held.poll()
                await stream.send()

    async def _upload(self, request: GetBlob, stream: Stream) -> None:
        """Four queues, so that newcomers' downloads never hold up a round."""
        modules = self._modules.values()
        ours = (each for held in modules for each in (held.contributor.outstanding, held.holder.closing.passed))
        if any(each and each.body.payload == request.blob for each in ours):
            await self._uploads.send(request, stream, "our contributions", OWN_PAYLOAD_UPLOADS)
        elif any(held.holder.log.rules.payload_size == request.blob.size for held in modules):
            await self._uploads.send(request, stream, "updates")
        else:
            await self._uploads.send(request, stream, "files" if request.blob.id in self._run_files else "snapshots")

    def _held(self, module: str) -> HeldModule:
        if module not in self._modules:
            raise Refused(f"it doesn't hold {module}")
        return self._modules[module]


def _page(log: Log, landmarks: dict[int, str]) -> LogPage:
    commits: list[str] = []
    size = 0
    for entry in log.after(landmarks):
        size += len(entry.text)
        if commits and size > PAGE_CHARACTERS:
            return LogPage(commits=tuple(commits), more=True)
        commits.append(entry.text)
    return LogPage(commits=tuple(commits), more=False)
