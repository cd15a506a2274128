"""The ticket in a run's address: what it admits, where it may never show, and how it is replaced."""

import json
import shlex
import signal
from dataclasses import replace
from itertools import permutations

import pytest

from dipaco.averaging.log import Log
from dipaco.averaging.misconduct import reputation_refusal
from dipaco.averaging.reputation import Reputation
from dipaco.averaging.rules import Rules
from dipaco.dht.requests import GetBlob, GetLog, PutHead, PutOffer
from dipaco.peer.credentials import Credentials
from dipaco.run.certificates import Certificate, Pass, open_certificate
from dipaco.run.errors import DipacoError
from dipaco.run.folder import RunFolder
from dipaco.run.phase import Phase
from dipaco.run.policy import Amendment, NewTicket, Policy
from dipaco.run.signed import sign
from dipaco.run.tickets import Ticket, saved_tickets, tickets_in, without_ticket
from tests.support.commands import BRIEF
from tests.support.processes import LOOPBACK, run_folder_of
from tests.support.protocol_world import MODULE, ORGANISER, commit, contribution, key, small_run
from tests.support.simulator.scenes import log_of, recover, wait_for_merges, world_with
from tests.support.simulator.toy import TICKET
from tests.support.slow_swarm import ONE_PATH, id_of
from tests.support.slow_swarm import wait_for_merges as wait_for_real_merges

BY_TICKET = "swarm.access=ticket"
SECOND, THIRD = Ticket(b"2" * 16), Ticket(b"3" * 16)
RUN = sign(ORGANISER, small_run(BY_TICKET).body.model_copy(update={"ticket": TICKET.key.id}))
NODE, OWNER, STRANGER = map(key, range(3))
PLACE = f"/ip4/127.0.0.1/tcp/1/p2p/{NODE.id}"


def pass_of(signer, member=NODE, run=RUN.id):
    return sign(signer, Pass(run=run, member=member.id)).text


def named(shown):
    return sign(OWNER, Certificate(run=RUN.id, member=NODE.id, name="\U0001f600" * 40, ticket_pass=shown)).text


def replacement(ticket, *kept, time_ms=1, run=RUN.id):
    new = NewTicket(time_ms=time_ms, ticket=ticket.key.id, former=(), kept_nodes=tuple(each.id for each in kept))
    return sign(ORGANISER, Amendment(run=run, term=0, new_ticket=new))


def amended(*amendments):
    policy = Policy(RUN)
    for each in amendments:
        policy.amend([each])
    return policy


def test_an_address_stays_one_word_and_any_cut_or_slip_in_its_ticket_shows():
    (address,) = SECOND.added_to([PLACE])
    assert shlex.quote(address) == address and (without_ticket(address), tickets_in([address])) == (PLACE, (SECOND,))
    assert tickets_in([PLACE]) == () and SECOND.encode() not in repr(Credentials(tickets=(SECOND,)))
    start = len(address) - len(SECOND.encode())
    slips = (address[:at] + "ab"[address[at] == "a"] + address[at + 1 :] for at in range(start, len(address)))
    for damaged in (*(address[:end] for end in range(len(PLACE) + 2, len(address))), *slips, f"{address}é"):
        with pytest.raises(DipacoError, match="cut short or altered"):
            tickets_in([damaged])


@pytest.mark.parametrize(
    ("certificate", "reason"),
    [
        (None, "it has none"),
        (named(None), "it has none"),
        (pass_of(TICKET.key, STRANGER), "card of another key"),
        (named(pass_of(TICKET.key, STRANGER)), "someone else's pass"),
        (pass_of(TICKET.key, run="0" * 64), "another key or run"),
        (pass_of(NODE), "isn't one that this node knows"),
    ],
    ids=range(6),
)
def test_only_the_tickets_pass_for_that_very_key_admits_it(certificate, reason):
    for good in (pass_of(TICKET.key), named(pass_of(TICKET.key))):
        assert Policy(RUN).refusal(NODE.id, good, 0) is None and open_certificate(good).voice == NODE.id
    assert reason in Policy(RUN).refusal(NODE.id, certificate, 0)


def test_the_latest_ticket_holds_in_any_order_and_a_former_one_admits_only_the_kept():
    for order in permutations([replacement(SECOND, STRANGER), replacement(THIRD, NODE, time_ms=2)]):
        policy = amended(*order)
        for ticket in (TICKET, SECOND):
            assert policy.refusal(NODE.id, pass_of(ticket.key), 0) is None
            assert "replaced its ticket" in policy.refusal(STRANGER.id, pass_of(ticket.key, STRANGER), 0)
        assert policy.refusal(STRANGER.id, pass_of(THIRD.key, STRANGER), 0) is None
        assert "it has none" in policy.refusal(NODE.id, None, 0)


def test_a_log_is_valid_whatever_the_ticket_but_no_node_takes_up_a_strangers_work():
    policy = amended(replacement(SECOND))
    empty, reputation = Log(Rules.of(Phase(policy), MODULE)), Reputation(OWNER.id, policy, 0)
    for certificate, welcome in ((named(pass_of(TICKET.key)), True), (pass_of(NODE), False), (None, False)):
        work = contribution(empty.rules, NODE, certificate=certificate)[0]
        log = empty.extended([commit(empty, work, proposer=NODE, certificate=certificate)])
        assert (reputation_refusal(reputation, empty, work) is None) == welcome
        assert (reputation.first_objection(log, 0, can_probe=False) is None) == welcome


def test_a_swarm_gives_a_stranger_nothing_and_goes_on_when_its_ticket_is_replaced():
    with world_with(BY_TICKET) as world:
        founder, kept, evicted = world.found(2)
        wait_for_merges(world, kept, evicted)
        network, held = founder.process.network, kept.node.replicas[MODULE]
        requests = [GetBlob(blob=blob, first_chunk=0, chunks=1) for blob in world.run.files]
        requests += [GetLog(module=MODULE, landmarks={}), PutOffer(input=held.contributor.last.text)]
        requests += [PutHead(run=world.run.id, module=MODULE, head=held.holder.log.head)]

        def assert_refused(peer, certificate, reason):
            for request in requests:
                with pytest.raises(DipacoError, match=reason):
                    network.handler(peer.id, request.model_copy(update={"certificate": certificate}), None).send(None)
            assert not network.admits(
                sign(peer, kept.node.heartbeat.describe(10**13).model_copy(update={"certificate": certificate}))
            )

        assert_refused(STRANGER, None, "it has none")
        assert_refused(STRANGER, kept.process.network.certificate, "card of another key")

        founder.node.gossip.amend([replacement(SECOND, founder.key, kept.key, run=world.run.id)])
        earned = log_of(founder).tokens_by_key[evicted.key.id]
        world.wait_until(lambda: not evicted.up, 10, "one to be shut out")
        assert "replaced the ticket" in evicted.process.outcome and kept.said("This node stays")
        assert_refused(STRANGER, pass_of(TICKET.key, STRANGER, world.run.id), "replaced its ticket")
        newcomer = world.add()
        for machine in (newcomer, evicted):
            machine.credentials = replace(machine.credentials, tickets=(SECOND,))
            machine.start(founder)
        wait_for_merges(world, kept, newcomer, evicted, rounds=12)
        recover(world)
        assert log_of(newcomer).tokens_by_key[evicted.key.id] > earned > 0


def test_the_printed_address_alone_opens_a_run_and_its_ticket_shows_nowhere_else(
    cli, make_run, copy, swarm, tmp_path, monkeypatch
):
    run = copy(make_run(*BRIEF))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "a user without the organiser's key"))
    founder, address = swarm.bootstrap(run)
    bare, (ticket,) = without_ticket(address), tickets_in([address])
    said = []
    for given, cause in [
        (bare, "ends in /ticket/"),
        (address[:-3], "cut short"),
        (*SECOND.added_to([bare]), "not for"),
    ]:
        for command in (
            ["pull", tmp_path / "stolen", "--with-data"],
            ["status"],
            ["doctor", "--host-maddrs", LOOPBACK],
        ):
            result = cli(*command, "--initial-peers", given, code=1)
            said.append(result.out + result.err)
            assert said[-1].count(cause) == 1 and not (tmp_path / "stolen").exists()
    said += [cli("status", address, code=1).err, cli("pull", "out", address, code=2).err]
    said += [cli("doctor", "--host-maddrs", LOOPBACK, "--initial-peers", *ticket.added_to([PLACE]), code=1).out]
    stranger, ada = swarm.join("stranger", bare), swarm.join("ada", address, "--name", "Ada")
    assert stranger.popen.wait() == 1 and "ends in /ticket/" in stranger.output.splitlines()[-1]
    ada.finish()
    said += [cli("status", "--initial-peers", address, "--json").out]
    assert [(each["name"], *each["keys"]) for each in json.loads(said[-1])["credit"]] == [("Ada", id_of(ada))]
    cli("pull", tmp_path / "pulled", "--initial-peers", address)
    cli("pull", tmp_path / "whole", "--initial-peers", address, "--with-data")

    assert not [text for text in said if ticket.encode()[:20] in text]
    files = (file for home in (founder.home, ada.home, tmp_path / "pulled") for file in home.rglob("*"))
    holders = {file for file in files if file.is_file() and ticket.encode().encode() in file.read_bytes()}
    assert holders == {ada.home / "last-join.json", *(run_folder_of(each) / "ticket" for each in (founder, ada))}
    assert {file.stat().st_mode & 0o777 for file in holders} == {0o600}
    assert saved_tickets(tmp_path / "whole" / "ticket") == [ticket]

    founder.kill()
    for name, source in (("ada", []), ("heir", [tmp_path / "pulled"])):
        _, line = swarm.bootstrap(*source, name=name)
        assert tickets_in([line]) == (ticket,)
        swarm.wait_for_status(line, lambda status: status["complete"], "the node to show its complete run")


def test_an_organiser_replaces_the_ticket_of_a_live_run(cli, make_run, copy, slow_swarm, tmp_path):
    run, swarm = copy(make_run(*ONE_PATH)), slow_swarm
    founder, old = swarm.bootstrap(run)
    volunteer = swarm.join("volunteer", old)
    second, seconds_line = swarm.bootstrap("--initial-peers", old, name="second")
    assert tickets_in([seconds_line]) == tickets_in([old])
    wait_for_real_merges([volunteer], founder)

    def amend(*flags):
        return cli("amend", run, *flags, "--state-dir", founder.home)

    (run / "ticket").unlink()  # the organiser's key does without
    result = amend("--replace-ticket")
    new = result.out.split()[3]
    assert without_ticket(new) == without_ticket(old) and id_of(volunteer)[-8:] in result.err
    founder.wait_for(f"dipaco-peer join --initial-peers {new}")
    second.wait_for("hasn't got the new one")
    amend("--rotate-key")
    for line in (old, seconds_line):
        assert "replaced the ticket" in cli("pull", tmp_path / "late", "--initial-peers", line, code=1).err
    volunteer.signal(signal.SIGINT)
    volunteer.popen.wait()
    volunteer = swarm.start("volunteer", "join", "--state-dir", volunteer.home)
    wait_for_real_merges([volunteer], founder)

    newest = amend("--replace-ticket", "--evict").out.split()[3]
    for process in (volunteer, second):
        assert process.popen.wait() == 1 and "replaced the ticket" in process.output.splitlines()[-1]
    founder.wait_for(f"dipaco-peer join --initial-peers {newest}")
    assert "ticket" in cli("status", "--initial-peers", new, code=1).err
    cli("pull", tmp_path / "pulled", "--initial-peers", newest)
    assert id_of(volunteer)[-8:] in cli("verify", tmp_path / "pulled").out

    amend("--replace-ticket")
    assert RunFolder.open(run).policy.kept_nodes == {id_of(founder)}, "work in the log lets no evicted key back in"


def test_a_refused_replacement_changes_nothing(cli, make_run, copy):
    run = copy(make_run(*BRIEF))
    before = (run / "ticket").read_bytes()
    assert "goes with --replace-ticket" in cli("amend", run, "--evict", code=1).err
    assert "add --evict" in cli("amend", run, "--replace-ticket", "--offline", code=1).err
    assert "No address" in cli("amend", run, "--replace-ticket", code=1).err
    assert (run / "ticket").read_bytes() == before and not (run / "amendments").exists()
    invited = make_run(*BRIEF, "swarm.access=invited")
    assert "has no ticket" in cli("amend", invited, "--replace-ticket", "--evict", "--offline", code=1).err
    assert not (invited / "ticket").exists()
