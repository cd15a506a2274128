"""Answers other peers' requests."""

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
from dipaco.peer.context import NodeContext
from dipaco.peer.fetcher import BlobFetcher
from dipaco.peer.gossip import Gossip
from dipaco.peer.replica import Replica
from dipaco.peer.replicas import Replicas
from dipaco.peer.reputation import EvidenceStore
from dipaco.run.messages import contributions_in, open_input
from dipaco.run.policy import Amendment
from dipaco.run.signed import open_signed

PAGE_CHARACTERS = 500_000
OWN_PAYLOAD_UPLOADS = 16


class RpcServer:
    def __init__(
        self,
        context: NodeContext,
        reputation: Reputation,
        fetcher: BlobFetcher,
        replicas: Replicas,
        gossip: Gossip,
        evidence: EvidenceStore,
    ) -> None:
        self._context, self._folder = context, context.folder
        self._reputation = reputation
        self._fetcher = fetcher
        self._replicas = replicas
        self._gossip = gossip
        self._evidence = evidence
        self._uploads = Uploads(context.folder.store)

    async def __call__(self, peer: str, request: Request, stream: Stream) -> None:
        if reason := self._refusal(peer, request):
            raise Refused(reason)
        match request:
            case Hello():
                await stream.send(Welcome(manifest=self._folder.signed.text).encode())
            case GetTime():
                await stream.send(Time(time_ms=int(self._context.now() * 1000)).encode())
            case GetLog():
                await stream.send_text(_page(self._replica(request.module).log, request.landmarks).encode())
            case GetBlob():
                await self._get_blob(peer, request, stream)
            case PutOffer():
                self._put_offer(peer, request)
                await stream.send()
            case PutHead():
                self._put_head(peer, request)
                await stream.send()
            case GetAmendments():
                texts = tuple(each.text for each in self._folder.policy.amendments)
                await stream.send(PutAmendments(amendments=texts).encode())
            case PutAmendments():
                self._gossip.amend(open_signed(Amendment, text) for text in request.amendments)
                await stream.send()
            case GetEvidence(key=key) if key in self._evidence.against:
                await stream.send(self._evidence.against[key].encode())
            case GetEvidence():
                raise Refused("it has no such evidence")

    def _refusal(self, peer: str, request: Request) -> str | None:
        """Return why a peer may not make this request, if it may not.

        Anyone may read the manifest and the amendments, which say who is admitted. A banned node may still download, so
        that it can recover.
        """
        if isinstance(request, PutOffer | PutHead):
            return self._reputation.refusal(peer, request.certificate)
        is_private = self._folder.policy.by_ticket and isinstance(request, GetLog | GetEvidence)
        if is_private or isinstance(request, GetBlob):
            return self._reputation.admission_refusal(peer, request.certificate)
        return None

    def _put_offer(self, peer: str, request: PutOffer) -> None:
        offered = open_input(request.input)
        replica = self._replica(offered.body.module)
        merged = any(map(replica.log.has_merged, contributions_in(offered)))  # its sender will soon see
        if not merged and (refusal := replica.holder.offer(offered, peer)):
            raise Refused(str(refusal))
        replica.poll()

    def _put_head(self, peer: str, request: PutHead) -> None:
        if request.run != self._folder.id:
            raise Refused("it is in another run")
        if request.revision < self._folder.phase.since:
            raise Refused("the organiser has taken the run back")
        replica = self._replica(request.module)
        replica.holder.hear(peer, request.head)
        replica.poll()

    async def _get_blob(self, peer: str, request: GetBlob, stream: Stream) -> None:
        """Upload from one of six queues, so that newcomers' downloads never hold up a round."""
        replicas, blob = self._replicas.values(), request.blob
        for replica in replicas:
            replica.note_download(blob)
        ours = (each for one in replicas for each in (one.contributor.outstanding, one.holder.proposer.passed))
        if (base := self._fetcher.base) and blob in base.local.files:
            await base.send(request, stream)
        elif any(each and each.body.payload == blob for each in ours):
            await self._uploads.send(request, stream, "our contributions", OWN_PAYLOAD_UPLOADS)
        elif groups := [each.holder.group for each in replicas if blob.size in each.log.rules.sent_sizes]:
            holds = any(peer in group.holders or peer in group.others for group in groups)
            await self._uploads.send(request, stream, "updates" if holds else "updates for newcomers")
        else:
            await self._uploads.send(request, stream, "files" if blob.id in self._fetcher.file_numbers else "snapshots")

    def _replica(self, module: str) -> Replica:
        if module not in self._replicas:
            raise Refused(f"it doesn't hold {module}")
        return self._replicas[module]


def _page(log: Log, landmarks: dict[int, str]) -> LogPage:
    commits: list[str] = []
    size = 0
    for entry in log.after(landmarks):
        size += len(entry.text)
        if commits and size > PAGE_CHARACTERS:
            return LogPage(commits=tuple(commits), more=True)
        commits.append(entry.text)
    return LogPage(commits=tuple(commits), more=False)
