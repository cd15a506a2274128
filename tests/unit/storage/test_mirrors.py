"""Fetching from a real HTTP server that fails in each way. A function stands in for the peers."""

import asyncio
import errno
import gzip
import logging
import ssl
import threading
from random import Random
from types import SimpleNamespace

import pytest
import uvloop

from dipaco.dht.throttle import Throttle
from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.run.folder import RunFolder
from dipaco.run.policy import MirrorList
from dipaco.run.store import CHUNK_BYTES, Blob, Store
from dipaco.storage import mirror_download, mirrors
from dipaco.storage.mirror_download import MirrorDownload
from dipaco.storage.mirror_errors import NO_MIRROR_WORKS
from dipaco.storage.mirrors import STRIKES, MirrorChoices, Mirrors
from dipaco.storage.s3_links import OwnAccount, anonymous_link
from tests.support.mirror_servers import KEY, SECRET, aws, dead_url, serve  # noqa: F401
from tests.support.protocol_world import small_run

CONTENT = Random(0).randbytes(2 * CHUNK_BYTES + 5)


class Reader:
    """A node's mirrors, on a clock that the test moves."""

    def __init__(self, path, blob, named, given, allowed):
        self.blob = blob
        self.folder = RunFolder(path, small_run())
        self.folder.policy.mirror_list = MirrorList(time_ms=0, urls=named)
        downloads = Downloads(None, self.folder.store)
        self.mirrors = Mirrors(self.folder, MirrorChoices(given, allowed), downloads)

    def fetch(self, peers_have_it=True, peers_give_it=True):
        """Returns who gave it."""
        store, source = self.folder.store, "mirror"
        store.remove([self.blob.id])

        async def from_peers():
            nonlocal source
            assert not store.has(self.blob)
            if not (peers_have_it and peers_give_it):
                raise PeerFailed("no peer gave it")
            source = "peers"
            store.put(CONTENT)

        uvloop.run(self.mirrors.fetch(self.blob, from_peers, peers_have_it))
        assert store.get(self.blob) == CONTENT
        return source

    def check(self):
        due = self.mirrors.checks(lambda: self.blob, for_proof=True)
        for each in due:
            uvloop.run(each)
        return len(due)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)

    def monotonic():
        clock.now += 1e-6
        return clock.now

    monkeypatch.setattr(mirrors, "time", SimpleNamespace(monotonic=monotonic))
    return clock


@pytest.fixture
def said(caplog, monkeypatch):
    monkeypatch.setattr(mirrors.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(mirrors.logger, "propagate", False)
    caplog.set_level(logging.INFO, mirrors.logger.name)
    return caplog


@pytest.fixture
def web(serve, tmp_path):  # noqa: F811
    server = serve(tmp_path / "site")
    server.blob = Store(server.folder / "run" / "blobs").put(CONTENT)
    server.mirror = f"{server.url}/run"
    return server


@pytest.fixture
def reader(web, tmp_path, clock):
    return lambda named=(), given=(), allowed=(): Reader(tmp_path / "node", web.blob, named, given, allowed)


def endless(request):
    request.answer()
    while not request.server.proposer.is_set():
        request.wfile.write(CONTENT)


def trickle(request):
    request.answer(request.content()[:CHUNK_BYTES])
    while not request.server.proposer.wait(0.01):
        request.wfile.write(b"x")


def redirect_to(url):
    return lambda request: request.answer(status=302, Location=url + request.path)


FAULTS = {
    "altered": (lambda request: request.answer(CONTENT[:-1] + b"?"), "is not the run's"),
    "short": (lambda request: request.answer(CONTENT[:-1]), "is not the run's"),
    "said to be huge": (lambda request: request.answer(Content_Length=str(10**12)), "is not the run's"),
    "endless": (endless, "is not the run's"),
    "compressed": (lambda request: request.answer(gzip.compress(CONTENT, 0), Content_Encoding="gzip"), "not the run's"),
    "broken off": (lambda request: request.answer(b"x", Content_Length=str(len(CONTENT))), "cut short"),
    "not HTTP": (lambda request: request.wfile.write(b"\x1b[2J\r\n\r\n"), "broken"),
    "absent": (lambda request: request.answer(status=404), "lacks file"),
    "forbidden": (lambda request: request.answer(status=403), "HTTP 403"),
    "in a loop": (redirect_to(""), "redirects too often"),
    "sent to a file": (redirect_to("file://"), "other than HTTP"),
    "sent to nonsense": (redirect_to("http://["), "broken"),
    "hanging": (lambda request: request.server.proposer.wait(), "too slow"),
    "trickling": (trickle, "too slow"),
}


def test_a_mirror_comes_before_peers_and_gets_no_saved_password(web, reader, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ada password hunter2")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    node = reader(given=(web.mirror,))
    assert node.mirrors.usable and not node.mirrors.proven
    assert node.fetch() == "mirror" and node.mirrors.proven
    assert node.folder.store.names() == {web.blob.id} and "Authorization" not in web.requests[0].headers


@pytest.mark.parametrize("fault", FAULTS)
def test_peers_stand_in_for_a_faulty_mirror_which_is_paused(web, reader, said, fault, monkeypatch):
    web.fault, words = FAULTS[fault]
    if words == "too slow":
        monkeypatch.setattr(mirror_download, "IDLE_SECONDS", 0.2)
    node = reader(named=(web.mirror,), allowed=("127.0.0.1",))
    assert node.fetch() == "peers" and not node.mirrors.proven
    assert words in node.mirrors.trouble and web.mirror in node.mirrors.trouble
    assert words in said.messages[0] and said.messages[0].isprintable()
    asked = web.connections
    assert node.fetch() == "peers" and web.connections == asked


def test_a_dead_mirror_gives_way_to_the_next_and_its_url_stays_private(web, reader, said):
    dead = f"{dead_url()}/unlisted"
    node = reader(given=(dead, web.mirror))
    assert node.fetch() == "mirror"
    assert f"{dead} is paused, as it can't be reached" in said.text
    assert "can't be reached" in node.mirrors.trouble and "127.0.0.1" not in node.mirrors.trouble


def test_pauses_grow_and_a_mirror_that_recovers_is_used_again(web, reader, clock, said):
    node = reader(given=(web.mirror,))
    web.fault, _ = FAULTS["absent"]
    checked_at = []
    for clock.now in (0, 0.5, 1.1, 2.5, 3.2, 7, 7.3):
        checked_at += [int(clock.now)] * node.check()
        assert node.mirrors.usable == (len(checked_at) < STRIKES) == (NO_MIRROR_WORKS not in node.mirrors.trouble)
    assert checked_at == [0, 1, 3, 7] and len(said.messages) == 1
    assert node.mirrors.failed_files == {web.blob.id}
    web.fault, clock.now = None, 16
    assert node.fetch() == "peers", "a trainer doesn't wait on a mirror that keeps failing"
    assert node.check() and node.mirrors.proven and node.mirrors.trouble is None and "works again" in said.text
    assert not node.check() and not node.mirrors.failed_files
    clock.now += 1000 * node.folder.config.training.round_seconds
    assert not node.mirrors.proven and node.check() and node.mirrors.proven


def test_a_file_that_failed_once_is_not_held_against_the_mirror_for_ever(web, reader, clock):
    node = reader(given=(web.mirror,))
    web.fault, _ = FAULTS["absent"]
    assert node.fetch() == "peers" and node.mirrors.failed_files
    clock.now += mirrors.CHECK_EVERY_ROUNDS * node.folder.config.training.round_seconds
    assert not node.mirrors.failed_files


def test_a_mirror_stands_in_for_peers_even_after_many_failures(web, reader, clock):
    node = reader(given=(web.mirror,))
    web.fault, _ = FAULTS["altered"]
    for _ in range(10):
        clock.now += mirrors.LONGEST_PAUSE_IN_NEED_SECONDS
        with pytest.raises(PeerFailed, match=r"no peer gave it; nor from mirror .* is not the run's"):
            node.fetch(peers_have_it=False)
    assert len(web.requests) == 10 and not node.folder.store.names()
    web.fault = None
    clock.now += mirrors.LONGEST_PAUSE_IN_NEED_SECONDS
    assert node.fetch(peers_have_it=False) == "mirror"


def test_one_bad_file_holds_up_no_other_that_only_the_mirror_has(web, reader):
    node = reader(given=(web.mirror,))
    node.blob = Blob.of(b"not on the mirror")
    for _ in range(2 * STRIKES):
        with pytest.raises(PeerFailed, match="lacks file"):
            node.fetch(peers_have_it=False)
    node.blob = web.blob
    assert node.fetch(peers_have_it=False) == "mirror" and len(web.requests) == 3  # two were for the absent one


def test_one_read_proves_a_list_of_mirrors_and_a_bootstrap_node_needs_none(web, reader):
    node = reader(given=(web.mirror, f"{web.url}/second"))
    assert not node.mirrors.checks(lambda: web.blob, for_proof=False)
    assert node.check() == 1 and node.mirrors.proven and not node.check()


def test_a_mirror_that_was_too_slow_gets_more_time_if_peers_fail(web, reader, monkeypatch):
    rates, run = [], MirrorDownload.run

    async def too_slow_at_first(reading, link):
        rates.append(reading.least_rate)
        if len(rates) == 1:
            raise mirrors.TooSlow("it is too slow")
        await run(reading, link)

    monkeypatch.setattr(MirrorDownload, "run", too_slow_at_first)
    assert reader(given=(web.mirror,)).fetch(peers_give_it=False) == "mirror"
    assert rates == [mirrors.LEAST_RATE_BESIDE_PEERS, mirrors.LEAST_RATE_ALONE]


def test_a_hanging_read_can_be_cancelled_and_a_full_disk_is_not_the_mirrors_fault(web):
    def write(chunk):
        raise OSError(errno.ENOSPC, "No space left on device")

    reading, link = MirrorDownload(web.blob, 1, [web.url], write), f"{web.mirror}/blobs/{web.blob.id}"
    with pytest.raises(OSError, match="No space"):
        uvloop.run(reading.run(link))

    async def cancel_it():
        task = asyncio.ensure_future(reading.run(link))
        while len(web.requests) < 2:
            await asyncio.sleep(0.01)
        task.cancel()
        await task

    web.fault, _ = FAULTS["hanging"]
    with pytest.raises(asyncio.CancelledError):
        uvloop.run(cancel_it())


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_the_runs_mirror_at_a_private_address_needs_the_volunteers_word(web, reader, said, host):
    url = web.mirror.replace("127.0.0.1", host)
    node = reader(named=(url,), allowed=(f"{url}-other",))
    assert node.fetch() == "peers" and not node.mirrors.usable and not web.connections
    assert said.messages[0].endswith(f"add: --allow-mirror {url}") and "--allow-mirror" in node.mirrors.trouble
    for choices in ({"allowed": (url,)}, {"allowed": (host,)}, {"given": (url,)}):
        assert reader(named=(url,), **choices).fetch() == "mirror"


def test_a_redirect_to_another_private_server_needs_it_too(web, reader, serve, said):  # noqa: F811
    front = serve(web.folder)
    front.fault, url = redirect_to(web.url), f"{front.url}/run"
    assert reader(named=(url,), allowed=(url,)).fetch() == "peers" and not web.connections
    assert said.messages[0].endswith(f"add: --allow-mirror {web.url}")
    assert reader(named=(url,), allowed=(url, web.url)).fetch() == "mirror"


def trust(pem, monkeypatch):
    trusting = ssl.create_default_context(cafile=pem)
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", trusting)  # it reads the system's on import


def test_https_needs_a_certificate_that_this_machine_trusts(web, reader, said, tmp_path, monkeypatch):
    web.use_tls(tmp_path / "mirror.pem")
    url = f"{web.url}/run"
    assert reader(given=(url,)).fetch() == "peers" and "certificate" in said.text
    trust(tmp_path / "mirror.pem", monkeypatch)
    assert reader(given=(url,)).fetch() == "mirror"


@pytest.mark.parametrize("kibibytes", range(100, 1300, 100))
def test_a_capped_https_download_is_whole_though_the_server_hangs_up_before_it_is_read(
    web, tmp_path, monkeypatch, kibibytes
):
    web.use_tls(tmp_path / "mirror.pem")
    trust(tmp_path / "mirror.pem", monkeypatch)
    content, got = CONTENT[: kibibytes * 1024], bytearray()
    blob = Store(web.folder).put(content)
    uvloop.run(MirrorDownload(blob, 1, [web.url], got.extend, Throttle(mbit=40)).run(f"{web.url}/{blob.id}"))
    assert got == content


def test_a_signed_redirect_is_followed_to_the_letter(web, reader):
    link = f"/run/blobs/{web.blob.id}?signature=a%2Fb%7E%3d"

    def once(request):
        web.fault = None
        request.answer(status=307, Location=link)

    web.fault = once
    assert reader(given=(web.mirror,)).fetch() == "mirror" and web.requests[1].path == link


def test_a_public_mirror_is_used_unasked_but_each_connection_is_judged_anew(web, reader, monkeypatch):
    verdicts = [True, True, False]  # as if its name led to a private address by the time of the redirect
    monkeypatch.setattr(mirror_download, "is_public", lambda address: verdicts.pop(0))
    node = reader(named=(web.mirror,))
    assert node.fetch() == "mirror"
    web.fault = redirect_to("")
    assert node.fetch() == "peers" and web.connections == 2 and "private address" in node.mirrors.trouble


def test_a_file_is_found_in_its_usual_folder_or_in_the_overflow_and_the_last_place_is_tried_first(web, reader):
    usual, node = web.folder / "run/blobs" / web.blob.id, reader(given=(web.mirror,))
    (other := web.folder / "run/overflow/blobs" / web.blob.id[:2] / web.blob.id).parent.mkdir(parents=True)
    for old, new in [(usual, usual), (usual, other), (other, other), (other, usual)]:
        old.rename(new)
        web.requests.clear()
        assert node.fetch() == "mirror" and len(web.requests) == len({old, new})


@pytest.mark.parametrize("secret", [SECRET, None])
@pytest.mark.parametrize(
    ("bucket", "region", "start"),
    [
        ("run", "af-south-1", "https://run.s3.af-south-1.amazonaws.com/a"),
        ("my.run", "eu-south-2", "https://s3.eu-south-2.amazonaws.com/my.run/a"),
        ("run", "cn-north-1", "https://run.s3.cn-north-1.amazonaws.com.cn/a"),
    ],
)
def test_a_link_to_amazon_has_the_host_of_the_buckets_region(aws, monkeypatch, secret, bucket, region, start):  # noqa: F811
    aws("", secret)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    url = f"s3://{bucket}/a"
    assert OwnAccount().link(url, region).partition("?")[0] == anonymous_link(url, region) == start
    monkeypatch.setenv("AWS_DEFAULT_REGION", region)
    assert OwnAccount().link(url, None).startswith(start)
    aws("https://minio.example.org", secret)
    assert OwnAccount().link(url, region).startswith(f"https://minio.example.org/{bucket}/a")


@pytest.mark.parametrize("secret", [SECRET, None])
def test_reads_at_once_all_move_to_a_region_that_the_global_host_does_not_serve(web, reader, aws, monkeypatch, secret):  # noqa: F811
    """The local server stands in for Amazon's hosts, whose names come to it as the first part of the path."""
    run, both_asked = mirror_download.MirrorDownload.run, threading.Barrier(2, timeout=60)
    monkeypatch.setattr(
        mirror_download.MirrorDownload, "run", lambda self, link: run(self, link.replace("https:/", web.url))
    )

    def amazon(request):
        host = request.path.split("/")[1]
        if host == "run.s3.af-south-1.amazonaws.com" and (not secret or "%2Faf-south-1%2Fs3" in request.path):
            return request.answer(CONTENT)
        both_asked.wait()
        request.answer(b"<Code>IllegalLocationConstraintException</Code>", 400, x_amz_bucket_region="af-south-1")

    async def two_reads(mirrors):
        (mirror,) = mirrors._all()
        await asyncio.gather(*(mirrors._read(mirror, web.blob, 1, each.extend) for each in received))

    aws("", secret)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    web.fault, received = amazon, [bytearray(), bytearray()]
    uvloop.run(two_reads(reader(named=("s3://run",), allowed=(web.url, *["s3://run"] * bool(secret))).mirrors))
    assert received == [CONTENT, CONTENT] and len(web.requests) == 4


@pytest.mark.parametrize("secret", [SECRET, None])
def test_an_allowed_bucket_is_read_with_the_users_settings_in_the_region_that_it_names(web, reader, aws, secret):  # noqa: F811
    def moved_once(request):
        web.fault = None
        request.answer(status=301, x_amz_bucket_region="eu-north-1")

    aws(web.url, secret)
    web.fault = moved_once
    assert reader(named=("s3://run",), allowed=("s3://run",)).fetch() == "mirror"
    query = web.requests[1].path.partition("?")[2]
    assert (KEY in query and "eu-north-1" in query and SECRET not in query) if secret else not query


@pytest.mark.parametrize("skips", [True, False], ids=["with ranges", "without"])
def test_a_large_file_goes_on_where_it_broke_off(web, reader, monkeypatch, skips):
    def rest(request):
        assert request.headers["Range"] == f"bytes={CHUNK_BYTES}-"
        request.answer(CONTENT[skips * CHUNK_BYTES :], 206 if skips else 200)

    monkeypatch.setattr(mirrors, "RESUMED_FROM_BYTES", CHUNK_BYTES)
    node = reader(given=(web.mirror,))
    web.fault = lambda request: request.answer(CONTENT[: CHUNK_BYTES + 9], Content_Length=str(len(CONTENT)))
    with pytest.raises(PeerFailed):
        node.fetch(peers_have_it=False)
    web.fault = rest
    assert reader(given=(web.mirror,)).fetch(peers_have_it=False) == "mirror"
