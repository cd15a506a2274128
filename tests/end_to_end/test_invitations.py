"""Invitations, amendments, owners and credit."""

import json
import shlex
from itertools import permutations

import pytest

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.dht.requests import GetBlob, PutOffer
from dipaco.peer.credentials import Credentials
from dipaco.run.certificates import Certificate, Guest
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.phase import Phase
from dipaco.run.policy import Amendment, Policy
from dipaco.run.signed import sign
from dipaco.storage.progress import credit_table
from tests.support.commands import BRIEF
from tests.support.protocol_world import MODULE, ORGANISER, commit, contribution, key, small_run
from tests.support.simulator.scenes import log_of, wait_for_merges, world_with
from tests.support.simulator.world import START
from tests.support.slow_swarm import id_of

INVITED = "swarm.access=invited"
RUN = small_run(INVITED)
NODE, GUEST, SUCCESSOR, STRANGER = map(key, range(4))
INVITEE = Guest.issue(ORGANISER, RUN.id, GUEST, 5000)
CERTIFICATE = INVITEE.certificate(NODE.id, "Ada")


def amendment(signer=ORGANISER, term=0, run=RUN.id, **fields):
    return sign(signer, Amendment(run=run, term=term, **fields))


def amended(*amendments):
    policy = Policy(RUN)
    policy.amend(amendments)
    return policy


@pytest.mark.parametrize(
    ("certificate", "time_ms", "reason"),
    [
        (None, 0, "it has none"),
        (CERTIFICATE, 5000, "expired on 1970-01-01"),
        (INVITEE.certificate(STRANGER.id, ""), 0, "card of another key"),
        (Guest.issue(ORGANISER, "0" * 64, GUEST, 5000).certificate(NODE.id, ""), 0, "another key or run"),
        (Guest.issue(STRANGER, RUN.id, GUEST, 5000).certificate(NODE.id, ""), 0, "isn't signed by"),
        (Guest(STRANGER, INVITEE.invitation).certificate(NODE.id, ""), 0, "someone else's invitation"),
        (sign(GUEST, Certificate(run=RUN.id, member=NODE.id, name="")).text, 0, "it has none"),
    ],
)
def test_only_the_organisers_unexpired_invitation_admits_a_key(certificate, time_ms, reason):
    assert Policy(RUN).refusal(NODE.id, Guest.parse(INVITEE.encode()).certificate(NODE.id, "Ada"), 4999) is None
    assert reason in Policy(RUN).refusal(NODE.id, certificate, time_ms)


def test_a_log_of_an_invited_run_takes_no_work_and_no_commit_without_an_invitation():
    empty = Log(Rules.of(Phase(Policy(RUN)), MODULE))

    def work(author, **fields):
        return contribution(empty.rules, author, **fields)[0]

    log = empty.extended(
        [commit(empty, work(NODE, certificate=CERTIFICATE), proposer=NODE, certificate=CERTIFICATE, time_ms=1000)]
    )
    assert log.refusal(work(NODE, sequence=2)) is None, "the log has its card"
    assert "it has none" in str(log.refusal(work(STRANGER)))
    with pytest.raises(Invalid, match="may not close"):
        log.extended([commit(log, work(NODE, sequence=2), proposer=STRANGER)])
    with pytest.raises(Invalid, match="expired"):
        log.extended([commit(log, work(NODE, sequence=2), proposer=NODE, certificate=CERTIFICATE, time_ms=5000)])


def test_amendments_give_one_result_in_any_order_and_only_the_organisers_count():
    amendments = [amendment(revoked=(each.id,)) for each in (GUEST, STRANGER)]
    amendments += [amendment(revoked=(GUEST.id,), successor=SUCCESSOR.id), amendment(SUCCESSOR, 1, revoked=(NODE.id,))]
    results = {
        (each.digest, frozenset(each.revoked)) for each in (amended(*order) for order in permutations(amendments))
    }
    assert [revoked for _, revoked in results] == [{GUEST.id, NODE.id}]
    for forged in (amendment(STRANGER), amendment(SUCCESSOR, 1), amendment(run="0" * 64)):
        with pytest.raises(Invalid):
            amended(forged)


def test_a_replaced_key_can_do_nothing_more_and_only_listed_invitations_outlast_it():
    policy = amended(amendment(successor=SUCCESSOR.id, kept_invitations=(INVITEE.invitation.id,)))
    assert policy.amend([amendment(successor=STRANGER.id), amendment(revoked=(NODE.id,))]) == []
    assert policy.organiser == SUCCESSOR.id and policy.refusal(NODE.id, CERTIFICATE, 0) is None
    assert "replaced" in policy.refusal(
        NODE.id, Guest.issue(ORGANISER, RUN.id, GUEST, 9000).certificate(NODE.id, ""), 0
    )
    assert policy.refusal(NODE.id, Guest.issue(SUCCESSOR, RUN.id, GUEST, 9000).certificate(NODE.id, ""), 0) is None


def test_one_owners_nodes_add_up_under_its_latest_name_and_a_borrowed_name_stays_apart():
    run = small_run("model.experts=[1]", shard_tokens=(1,))
    log = Log(Rules.of(Phase(Policy(run)), MODULE))
    for sequence, (node, owner, name) in enumerate(
        [(4, GUEST, "Old"), (5, GUEST, "A\x1bda"), (6, STRANGER, "A\x1bda")], 1
    ):
        certificate = sign(owner, Certificate(run=run.id, member=key(node).id, name=name)).text
        log = log.extended(
            [commit(log, contribution(log.rules, key(node), sequence=sequence, tokens=10, certificate=certificate)[0])]
        )
    table = credit_table(run.body.topology, {MODULE: log})
    assert [(each.owner, each.name, each.tokens) for each in table] == [
        (GUEST.id, "A?da", 20),
        (STRANGER.id, "A?da", 10),
    ]


def test_guests_train_with_the_organiser_away_until_they_expire_or_are_revoked():
    with world_with(INVITED) as world:
        machines = [world.add("bootstrap", source=world.run), *(world.add() for _ in range(4))]
        founder, lasting, expiring, revoked, stranger = machines
        for machine, rounds in ((founder, 99), (lasting, 99), (expiring, 10), (revoked, 99)):
            expires_ms = int((START + rounds * world.round_seconds) * 1000)
            guest = Guest.issue(ORGANISER, world.run.id, key(machines.index(machine)), expires_ms)
            machine.credentials = Credentials(guest=guest)
        founder.start()
        for machine in machines[1:]:
            machine.start(founder)
        wait_for_merges(world, lasting, expiring, revoked)
        assert "is by invitation" in stranger.process.outcome
        offer = PutOffer(input=lasting.node.replicas[MODULE].contributor.last.text)
        for request in (offer, GetBlob(blob=world.run.files[-1], first_chunk=0, chunks=1)):
            with pytest.raises(DipacoError, match="it has none"):
                founder.process.network.handler(stranger.key.id, request, None).send(None)
        guest = revoked.credentials.guest.key.id
        founder.node.gossip.amend([amendment(run=world.run.id, revoked=(guest,))])
        world.wait_until(lambda: not revoked.up and not expiring.up, 10, "two to be shut out")
        assert "revoked it" in revoked.process.outcome and "expired" in expiring.process.outcome
        assert lasting.said("The organiser has revoked")
        wait_for_merges(world, lasting)
        assert stranger.key.id not in log_of(founder).tokens_by_key


def test_an_organiser_invites_revokes_and_changes_keys_and_the_pulled_run_shows_every_flipped_bit(
    cli, make_run, swarm, tmp_path, monkeypatch
):
    # One module, since a key's credit is its least in any slot, and each guest might finish a different one.
    run, pulled = make_run(*BRIEF, INVITED, "model.experts=[1]"), tmp_path / "pulled"
    assert "No address of" in cli("invite", run, code=1).err
    founder, address = swarm.bootstrap(run)
    ada, mallory = (cli("invite", run, "--state-dir", founder.home) for _ in range(2))
    assert shlex.split(ada.out)[:-1] == ["dipaco-peer", "join", "--initial-peers", address, "--invitation"]
    cli("revoke", run, mallory.err.split()[-1], "--initial-peers", address)
    cli("amend", run, "--rotate-key", "--offline")
    founder.wait_for("Serving run", times=2)

    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "another user"))
    invitation = ada.out.split()[-2:]
    guests = [swarm.join(name, address, *invitation, "--name", "[red]Ada") for name in ("left", "right")]
    refused = {
        "revoked it": swarm.join("mallory", address, *mallory.out.split()[-2:]),
        "is by invitation": swarm.join("stranger", address),
        "not 0123456789ab": swarm.join("pinned", address, *invitation, "--run", "0123456789ab"),
    }
    for reason, process in refused.items():
        assert process.popen.wait() == 1 and reason in process.output.splitlines()[-1]
    for guest in guests:
        guest.finish()
    assert (next(guests[0].home.glob("runs/*/private/invitation")).stat().st_mode & 0o777) == 0o600
    assert "is by invitation" in cli("pull", pulled, "--initial-peers", address, code=1).err and not pulled.exists()
    assert "needs the key" in cli("invite", run, "--initial-peers", address, code=1).err
    cli("pull", pulled, "--initial-peers", address, *invitation)

    (credit,) = swarm.status(address)["credit"]
    assert [credit] == json.loads(cli("status", pulled, "--json").out)["credit"]
    assert credit["keys"].keys() <= set(map(id_of, guests)) and credit["tokens"] >= 10_240
    assert f"{credit['tokens']:,}  100.0%  [red]Ada" in cli("verify", pulled).out
    files = sorted(file for file in pulled.rglob("*") if file.is_file())
    assert {file.parent.name for file in files} >= {"amendments", "blobs", "commits", "pulled", MODULE}
    for number, file in enumerate(files):
        content = file.read_bytes()
        place = number * 7919 % len(content)
        file.write_bytes(content[:place] + bytes([content[place] ^ 1 << number % 8]) + content[place + 1 :])
        assert str(file) in cli("verify", pulled, code=1).err
        file.write_bytes(content)
