"""A target reads some bytes and uses the result as a node would. It may refuse them in words, and do nothing else.

Signatures would stop nearly every input, so most targets sign theirs first, as any stranger can.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dipaco.averaging.codec import FLOAT32, FOUR_BIT, TWO_BIT, Payload, norm_of
from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.averaging.state import State
from dipaco.cli.screens.canvas import Canvas
from dipaco.cli.screens.views import VIEWS, Viewer, report
from dipaco.data.batches import Batches, DataPosition
from dipaco.data.token_files import decode_probe, encode_probe
from dipaco.dht.addresses import by_peer, scope_of
from dipaco.dht.directory import Query, Reply
from dipaco.dht.locator import LocateReply
from dipaco.dht.records import cells_open_to
from dipaco.dht.requests import GetBlob, GetLog, LogPage, PutOffer
from dipaco.dht.wire import parse_request
from dipaco.monitoring.status import build_status
from dipaco.peer.peer_table import PeerTable
from dipaco.peer.placement import Placement
from dipaco.peer.resources import ResourceLimits
from dipaco.run.certificates import Certificate, Guest, Pass, open_certificate
from dipaco.run.errors import DipacoError
from dipaco.run.evidence import Evidence
from dipaco.run.heartbeat import Heartbeat, Holding
from dipaco.run.manifest import Manifest, ShardIndex
from dipaco.run.messages import Commit, Contribution, Partial, open_commit, open_input, sign_bundle
from dipaco.run.phase import Phase
from dipaco.run.policy import Amendment, NewTicket, Policy, Revision, Rollback, RollbackPoint, Sharding
from dipaco.run.signed import FORMAT_VERSION, open_signed, sign
from dipaco.run.store import Blob
from dipaco.run.tickets import Ticket, tickets_in
from dipaco.run.token_layout import check_buckets
from tests.support.protocol_world import MODULE, ORGANISER, commit, contribution, key, small_run

RUN = small_run("growth.at=[0.5]")
RULES = Rules.of(Phase(Policy(RUN)), MODULE)
CONFIG, EMPTY, STRANGER = RUN.body.config, Log(RULES), key(1)
INVITEE = Guest.issue(ORGANISER, RUN.id, key(2), 10**13)
PASS = sign(key(4), Pass(run=RUN.id, member=STRANGER.id))
BY_TICKET = Policy(small_run("swarm.access=ticket"))
NEW_TICKET = NewTicket(time_ms=1, ticket=key(4).id, former=(key(5).id,), kept_nodes=(STRANGER.id,))
ADDRESS = f"/ip4/127.0.0.1/tcp/1/p2p/{STRANGER.id}"
CERTIFICATE = Certificate(
    run=RUN.id, member=STRANGER.id, name="", invitation=INVITEE.invitation.text, ticket_pass=PASS.text
)
WORK = contribution(RULES, STRANGER, certificate=INVITEE.certificate(STRANGER.id, "Name"))[0]
OTHER = contribution(RULES, key(3), path=1)[0]
ENTRY = commit(EMPTY, WORK, OTHER)
PARTIAL = Partial(
    run=RUN.id, module=MODULE, inputs=(WORK.id, OTHER.id), weights=(0.5, 0.5), payload=WORK.body.payload, norm=1.0
)
SEED = {module: RollbackPoint(round=0, commit=EMPTY.head.commit) for module in Phase(RULES.policy, 1).modules}
SHARDING = Sharding(router=RUN.body.router, index=RUN.body.index, shards=RUN.body.shards)
REVISION = Revision(number=1, config=CONFIG, sharding=SHARDING, rollback=Rollback(paths=1, points=SEED))
AMENDMENT = Amendment(
    run=RUN.id, term=0, revoked=(STRANGER.id,), successor=key(6).id, new_ticket=NEW_TICKET, revisions=(REVISION,)
)
BEAT = Heartbeat(
    run=RUN.id,
    expires_ms=20_000,
    role="volunteer",
    addresses=(f"/ip4/127.0.0.1/tcp/1/p2p/{key(4).id}/p2p-circuit/p2p/{STRANGER.id}",),
    holdings={MODULE: Holding(head=EMPTY.head, contributing=True, tokens_by_path={0: 1}, crowds={0: 1})},
    path=0,
    activity="training",
    notices=("a notice",),
    doubts={key(3).id: "probes"},
)


@dataclass
class Target:
    use: Callable[[bytes], object]
    examples: list[bytes]


def read(name, content):
    """Returns whether it was accepted."""
    try:
        TARGETS[name].use(content)
    except DipacoError as error:
        assert str(error).isprintable(), "a stranger's text reached the screen as it was"
        return False
    return True


def signed(kind, content, signer=STRANGER):
    start = f"dipaco/1 {kind} {signer.id}".encode()
    return b"%s %s\n%s" % (start, signer.sign(start + b"\n" + content).hex().encode(), content)


def text_of(content):
    return content.decode(errors="replace")


def use_input(offered):
    if EMPTY.refusal(offered) is None:
        show(EMPTY.extended([commit(EMPTY, offered)]))


def use_merge(kind, content):
    return text_of(b"\n".join([signed(kind, content), WORK.text.encode(), OTHER.text.encode()]))


def use_heartbeat(content):
    heartbeat, peer_table = open_signed(Heartbeat, signed("heartbeat", content)), PeerTable(RULES.phase)
    cells_open_to(heartbeat)
    peer_table.update(0, [heartbeat])
    by_peer(heartbeat.body.addresses)
    Placement(key(5).id, CONFIG, peer_table).group(MODULE, contributing=True).ranked(EMPTY)
    show(EMPTY, peer_table)


def show(log, peer_table=None):
    logs = {module: Log(Rules.of(RULES.phase, module)) for module in RUN.body.topology.modules()} | {MODULE: log}
    status, viewer = build_status(logs, peer_table), Viewer()
    viewer.events.follow(status)
    lines = report(status, Canvas(200))
    for viewer.view in VIEWS:
        lines += viewer.screen(status, 0, Canvas(160), 40)
    assert all(line.plain.isprintable() for line in lines)


def use_manifest(content):
    run = open_signed(Manifest, signed("manifest", content))
    ResourceLimits(10**10, 10**10).room_to_keep(Policy(run), "training on the CPU")
    policy = Policy(run)
    build_status({module: Log(Rules.of(Phase(policy), module)) for module in run.body.topology.modules()})


def use_certificate(content, kind="card"):
    certificate = text_of(signed(kind, content, INVITEE.key))
    for policy in (RULES.policy, BY_TICKET):
        policy.refusal(STRANGER.id, certificate, 0)
    open_certificate(certificate)


def use_places(content):
    for addresses in by_peer(LocateReply.parse(content).addresses).values():
        sorted(addresses, key=scope_of)


def use_amendment(content):
    policy = Policy(RUN)
    policy.amend([open_signed(Amendment, signed("amendment", content, ORGANISER))])
    Log(Rules.of(Phase(policy), MODULE)).following([ENTRY])


def use_index(content):
    for path, buckets in enumerate(ShardIndex.parse(content).paths):
        check_buckets(CONFIG, buckets, 10**9)
        Batches(None, buckets, CONFIG, path, STRANGER.id).files_ahead(DataPosition(), 0)


def request(body):
    return b'%c{"request":%s}' % (FORMAT_VERSION, body.encode())


TOKEN_FILE = Blob.of(bytes(10_000))
ONES = np.ones(100, np.float32)
TARGETS = {
    "envelope": Target(lambda raw: open_signed(Contribution, raw), [WORK.text.encode()]),
    "bundle": Target(open_commit, [ENTRY.text.encode()]),
    "input": Target(
        lambda raw: open_input(text_of(raw)), [sign_bundle(STRANGER, PARTIAL, (WORK, OTHER)).text.encode()]
    ),
    "contribution": Target(
        lambda raw: use_input(open_input(text_of(signed("contribution", raw)))), [WORK.body.encode()]
    ),
    "partial": Target(lambda raw: use_input(open_input(use_merge(Partial.KIND, raw))), [PARTIAL.encode()]),
    "commit": Target(
        lambda raw: show(EMPTY.grafted([open_commit(use_merge(Commit.KIND, raw))])), [ENTRY.body.encode()]
    ),
    "heartbeat": Target(use_heartbeat, [BEAT.encode()]),
    "manifest": Target(use_manifest, [RUN.body.encode()]),
    "card": Target(use_certificate, [CERTIFICATE.encode()]),
    "pass": Target(lambda raw: use_certificate(raw, "pass"), [PASS.body.encode()]),
    "ticket": Target(
        lambda raw: tickets_in([f"{ADDRESS}/ticket/{text_of(raw)}"]), [Ticket(bytes(16)).encode().encode()]
    ),
    "places": Target(use_places, [LocateReply(addresses=(ADDRESS,)).encode()]),
    "invitation": Target(lambda raw: Guest.parse(text_of(raw)), [INVITEE.encode().encode()]),
    "amendment": Target(use_amendment, [AMENDMENT.encode()]),
    "evidence": Target(
        lambda raw: Evidence.parse(raw).accused(RUN.id),
        [Evidence(texts=(ENTRY.text,)).encode(), Evidence.of_two(ENTRY, commit(EMPTY, WORK)).encode()],
    ),
    "request": Target(
        parse_request,
        [
            request(GetLog(module=MODULE, landmarks={1: ENTRY.id})),
            request(GetBlob(blob=WORK.body.payload, first_chunk=0, chunks=1)),
            request(PutOffer(input=sign(STRANGER, OTHER.body).text)),
        ],
    ),
    "query": Target(Query.parse, [Query(keys=("key",), servers=(STRANGER.id,), store="text").encode()]),
    "reply": Target(Reply.parse, [Reply(nearer=(STRANGER.id,), expiries={STRANGER.id: 1}, heartbeats=("",)).encode()]),
    "log page": Target(LogPage.parse, [LogPage(commits=(ENTRY.text,), more=False).encode()]),
    "index": Target(use_index, [ShardIndex(paths=({16: (TOKEN_FILE,), 64: (TOKEN_FILE, TOKEN_FILE)},)).encode()]),
    "2-bit payload": Target(lambda raw: Payload(raw, 300, TWO_BIT).norm(), [TWO_BIT.encode(ONES.repeat(3))]),
    "4-bit payload": Target(lambda raw: norm_of(FOUR_BIT.decode(raw, 100)), [FOUR_BIT.encode(ONES)]),
    "float32 payload": Target(lambda raw: norm_of(FLOAT32.decode(raw, 100)), [FLOAT32.encode(ONES)]),
    "state": Target(lambda raw: State.decode(raw, 100), [State(ONES, ONES).encode()]),
    "token file": Target(lambda raw: decode_probe(raw, CONFIG), [encode_probe(np.ones((2, 65), int), CONFIG)]),
}
