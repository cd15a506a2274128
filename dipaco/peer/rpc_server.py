"""A node's answers to other peers' requests."""

from collections.abc import Container, Mapping

from dipaco.averaging.log import Log
from dipaco.averaging.reputation import Reputation
from dipaco.dht.requests import (
    GetAmendments,
    GetBlob,
    GetEvidence,
    GetLog,
    GetTime,
    Hello,
    LogPage,
    PutAmendments,
    PutHead,
    PutOffer,
    Request,
    Time,
    Welcome,
)
from dipaco.dht.transfer import Uploads
from dipaco.dht.wire import Refused, Stream
from dipaco.peer.context import Host
from dipaco.peer.gossip import Gossip
from dipaco.peer.replica import Replica
from dipaco.run.folder import RunFolder
from dipaco.run.messages import contributions_in, open_input
from dipaco.run.policy import Amendment
from dipaco.run.signed import open_signed

PAGE_CHARACTERS = 500_000
OWN_PAYLOAD_UPLOADS = 16


class RpcServer:
    def __init__(
        self,
        host: Host,
        folder: RunFolder,
        modules: Mapping[str, Replica],
        run_files: Container[str],
        reputation: Reputation,
        gossip: Gossip,
    ) -> None:
        self._reputation = reputation
        self._bulletin = gossip
        self._clock = host.clock
        self._folder = folder
        self._modules = modules
        self._run_files = run_files
        self._uploads = Uploads(folder.store)

    async def __call__(self, peer: str, request: Request, stream: Stream) -> None:
        if reason := self._refusal(peer, request):
            raise Refused(reason)
        match request:
            case Hello():
                await stream.send(Welcome(manifest=self._folder.signed.text).encode())
            case GetTime():
                await stream.send(Time(time_ms=int(self._clock() * 1000)).encode())
            case GetLog():
                await stream.send(_page(self._held(request.module).holder.log, request.landmarks).encode())
            case GetBlob():
                await self._upload(peer, request, stream)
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
            case PutHead(revision=revision) if revision < self._folder.phase.since:
                raise Refused("the organiser has taken the run back")
            case PutHead():
                held = self._held(request.module)
                held.holder.hear(peer, request.head)
                held.poll()
                await stream.send()
            case GetAmendments():
                texts = tuple(each.text for each in self._folder.policy.amendments)
                await stream.send(PutAmendments(amendments=texts).encode())
            case PutAmendments():
                self._bulletin.amend(open_signed(Amendment, text) for text in request.amendments)
                await stream.send()
            case GetEvidence(key=key) if key in self._bulletin.evidence:
                await stream.send(self._bulletin.evidence[key].encode())
            case GetEvidence():
                raise Refused("it has no such evidence")

    def _refusal(self, peer: str, request: Request) -> str | None:
        """Anyone may read the manifest and the amendments, which say who is admitted.

        A banned node may still download, so that it can recover.
        """
        if isinstance(request, PutOffer | PutHead):
            return self._reputation.refusal(peer, request.certificate)
        if isinstance(request, GetBlob) or (
            self._folder.policy.by_ticket and isinstance(request, GetLog | GetEvidence)
        ):
            return self._reputation.admission_refusal(peer, request.certificate)
        return None

    async def _upload(self, peer: str, request: GetBlob, stream: Stream) -> None:
        """Five queues, so that newcomers' downloads never hold up a round."""
        modules = self._modules.values()
        for held in modules:
            held.note_download(request.blob)
        ours = (each for held in modules for each in (held.contributor.outstanding, held.holder.proposer.passed))
        if any(each and each.body.payload == request.blob for each in ours):
            await self._uploads.send(request, stream, "our contributions", OWN_PAYLOAD_UPLOADS)
        elif groups := [
            held.holder.group for held in modules if held.holder.log.rules.payload_size == request.blob.size
        ]:
            holds = any(peer in group.holders or peer in group.others for group in groups)
            await self._uploads.send(request, stream, "updates" if holds else "updates for newcomers")
        else:
            await self._uploads.send(request, stream, "files" if request.blob.id in self._run_files else "snapshots")

    def _held(self, module: str) -> Replica:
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
