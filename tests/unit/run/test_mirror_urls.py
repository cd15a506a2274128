"""What may name a mirror, whose list holds, and which addresses are public. Nothing here opens a connection."""

from itertools import permutations

import pytest

from dipaco.averaging.log import Log
from dipaco.averaging.rules import Rules
from dipaco.monitoring.status import build_status
from dipaco.peer.peer_table import PeerTable
from dipaco.run.errors import DipacoError, Invalid
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.hosts import is_public
from dipaco.run.mirror_urls import is_plainly_private, permits, read_mirror_urls, read_permissions
from dipaco.run.phase import Phase
from dipaco.run.policy import Amendment, MirrorList, Policy
from dipaco.run.signed import sign
from dipaco.storage.mirror_errors import NO_MIRROR_WORKS
from dipaco.storage.mirrors import MirrorChoices
from dipaco.storage.s3_links import anonymous_link, is_region
from tests.support.protocol_world import ORGANISER, key, small_run

RUN = small_run()
A, B, C = (f"https://example.org/{name}" for name in "abc")


def listing(time_ms, *urls, signer=ORGANISER, term=0, **fields):
    return sign(signer, Amendment(run=RUN.id, term=term, mirrors=MirrorList(time_ms=time_ms, urls=urls), **fields))


def signed_text(*urls):
    return listing(1, A).text.partition("\n")[2].replace(f'"{A}"', ",".join(f'"{url}"' for url in urls))


@pytest.mark.parametrize("url", [A, "http://[2001:db8::1]:8080/a%20b", "s3://my.bucket/runs/1", "s3://bucket"])
def test_http_and_s3_urls_name_mirrors(url):
    assert read_mirror_urls([url + "/", url], "--mirror") == (url,)
    assert Amendment.parse(signed_text(url)).mirrors.urls == (url,)


@pytest.mark.parametrize(
    "url",
    [
        *("/srv/run", "file:///srv/run", "ftp://example.org/run", "simplecache::https://example.org", "http://", ""),
        *("https://ada:hunter2@example.org", "s3://ada:hunter2@bucket", f"{A}?token=hunter2", f"{A}#x"),
        *(f"{A}::file", f"{A}/../b", f"{A}/%2e%2e/b", f"{A}/..%2fb", f"{A} b", f"{A}\x1b[2J", A + "a" * 256),
        *("http://example.org:65536", "http://example.org:0", "s3://bucket:80", "s3://example.org\\x"),
    ],
)
def test_nothing_else_does_and_a_refusal_shows_no_secret(url):
    with pytest.raises(DipacoError, match="--mirror can't use") as refusal:
        read_mirror_urls([url], "--mirror")
    assert "hunter2" not in str(refusal.value) and str(refusal.value).isprintable()
    with pytest.raises(Invalid):
        Amendment.parse(signed_text(url))


def test_a_list_has_at_most_eight():
    assert len(Amendment.parse(signed_text(*[A] * 8)).mirrors.urls) == 8
    with pytest.raises(Invalid):
        Amendment.parse(signed_text(*[A] * 9))


def test_the_latest_list_holds_in_any_order_and_a_change_of_key_ends_the_old_keys_say():
    successor = key(1)
    rotation = listing(2, B, successor=successor.id)
    revocation = sign(ORGANISER, Amendment(run=RUN.id, term=0, revoked=(key(2).id,)))
    for amendments, expected in [
        ([listing(1, C), listing(2, A), listing(2, B), revocation], (B,)),
        ([listing(1, A), listing(2)], ()),
        ([listing(9, A), rotation], (B,)),
    ]:
        for order in permutations(amendments):
            policy = Policy(RUN)
            for each in order:
                policy.amend([each])
            assert policy.mirrors == expected
    policy.amend([listing(3, C, signer=successor, term=1)])
    assert policy.mirrors == (C,)


def test_only_addresses_of_the_open_internet_are_public():
    private = """127.0.0.1 0.0.0.0 10.1.2.3 172.16.0.1 192.168.1.1 169.254.169.254 100.100.100.200 192.0.0.192
        168.63.129.16 224.0.0.1 255.255.255.255 :: ::1 fe80::1%eth0 fec0::1 fd00:ec2::254 ff0e::1 ::ffff:127.0.0.1
        ::127.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1:: 2001::1 127.1 2130706433 localhost"""
    assert not list(filter(is_public, private.split()))
    assert all(map(is_public, ["93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822"]))
    assert all(map(is_plainly_private, ["http://127.0.0.1:80/a", "http://[::1]", "http://nas", "http://nas.local"]))
    assert not any(map(is_plainly_private, [A, "s3://bucket", "http://93.184.216.34:81"]))


@pytest.mark.parametrize(
    ("permission", "inside", "outside"),
    [
        ("NAS", ["http://nas/run", "https://nas:8443"], ["http://nas.example.org", "http://nas@other", "s3://nas"]),
        ("nas:80", ["http://nas/run"], ["http://nas:81/run", "https://nas"]),
        ("[::1]", ["http://[::1]:8/run"], ["http://[::2]"]),
        ("http://nas/run/", ["http://nas:80/run", "http://nas/run/1"], ["http://nas/runs", "http://nas/run/%2e%2e/x"]),
        ("http://nas", ["http://nas/run"], ["http://nas:8/run", "https://nas/run", "http://nasty", "http://nas:x"]),
        ("s3://bucket", ["s3://bucket/run"], ["s3://buckets/run", "http://bucket"]),
    ],
)
def test_a_permission_covers_its_host_or_what_lies_below_its_url(permission, inside, outside):
    (permission,) = read_permissions([permission])
    assert [url for url in inside + outside if permits(permission, url)] == inside


def test_a_strangers_bucket_is_read_at_amazon_without_the_users_settings(monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    assert not MirrorChoices(allowed=("s3://ours", "theirs")).trusts("s3://theirs/run")
    assert MirrorChoices(allowed=("127.0.0.1:9",)).trusts("s3://theirs/run")
    assert anonymous_link("s3://theirs/a+b/c", None) == "https://theirs.s3.amazonaws.com/a%2Bb/c"
    assert anonymous_link("s3://a.b/c", "eu-west-1") == "https://s3.eu-west-1.amazonaws.com/a.b/c"
    assert is_region("us-gov-west-1") and not is_region("eu-west-1.example.org/")


def test_status_lists_mirrors_and_raises_no_alarm_over_files_while_one_works():
    policy = Policy(RUN)
    logs = {module: Log(Rules.of(Phase(policy), module)) for module in RUN.body.topology.modules()}
    peer_table = PeerTable(Phase(Policy(RUN)))
    beat = Heartbeat(run=RUN.id, expires_ms=9000, role="volunteer", files="1", file_count=40)
    peer_table.update(0, [sign(key(0), beat)])
    plain = build_status(logs, peer_table)
    policy.amend([listing(1, A)])
    mirrored = build_status(logs, peer_table)
    assert "No live node has" in str(plain.alarms) and plain.single_copies and plain.mirrors == []
    assert "No live node has" not in str(mirrored.alarms) and not mirrored.single_copies and mirrored.mirrors == [A]
    failing = beat.model_copy(update={"expires_ms": 9001, "notices": (f"{NO_MIRROR_WORKS} Mirror {A} is paused.",)})
    peer_table.update(0, [sign(key(0), failing)])
    assert build_status(logs, peer_table).alarms == plain.alarms
