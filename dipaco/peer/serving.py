"""A node's answers to other peers' requests."""

import time
from collections.abc import Container, Mapping

from dipaco.averaging.log import Log
from dipaco.dht.requests import GetBlob, GetLog, Hello, LogPage, PutHead, PutOffer, Request, Welcome
from dipaco.dht.transfer import Uploads
from dipaco.dht.wire import Refused, Stream
from dipaco.peer.held import HeldModule
from dipaco.run.folder import RunFolder
from dipaco.run.messages import Contribution
from dipaco.run.signed import open_signed
from dipaco.run.store import Blob

PAGE_CHARACTERS = 500_000
OWN_PAYLOAD_UPLOADS = 16


class Server:
    def __init__(self, folder: RunFolder, modules: Mapping[str, HeldModule], run_files: Container[Blob]) -> None:
        self._folder = folder
        self._modules = modules
        self._run_files = run_files
        self._uploads = Uploads(folder.store)

    async def __call__(self, peer: str, request: Request, stream: Stream) -> None:
        match request:
            case Hello():
                welcome = Welcome(time_ms=time.time_ns() // 1_000_000, manifest=self._folder.signed.text)
                await stream.send(welcome.encode())
            case GetLog():
                await stream.send(_page(self._held(request.module).holder.log, request.landmarks).encode())
            case GetBlob():
                await self._upload(request, stream)
            case PutOffer():
                contribution = open_signed(Contribution, request.contribution)
                held = self._held(contribution.body.module)
                if reason := held.holder.offer(contribution):
                    raise Refused(reason)
                held.poll()
                await stream.send()
            case PutHead():
                held = self._held(request.module)
                held.holder.hear(peer, request.head)
                held.poll()
                await stream.send()

    async def _upload(self, request: GetBlob, stream: Stream) -> None:
        """Three queues, so that newcomers' downloads never hold up a round."""
        ours = (held.contributor.outstanding for held in self._modules.values())
        if any(each and each.body.payload == request.blob for each in ours):
            await self._uploads.send(request, stream, "our contributions", OWN_PAYLOAD_UPLOADS)
        else:
            await self._uploads.send(request, stream, "files" if request.blob in self._run_files else "modules")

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
