"""`publish` to a stand-in for the hub, which has the real one's limits on a smaller scale."""

import base64
import hashlib
import io
import json
import re
import subprocess
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout

import pytest
import uvloop

from dipaco.dht.transfer import Downloads
from dipaco.dht.wire import PeerFailed
from dipaco.run.folder import RunFolder
from dipaco.storage.mirrors import MirrorChoices, Mirrors
from dipaco.workflows import publish_hub
from tests.support import REPOSITORY
from tests.support.commands import call_main
from tests.support.hub import LFS_BATCH, Hub, _entries
from tests.support.hub_client import client_of
from tests.support.processes import digests_of

ENTRIES_IN_A_FOLDER, FILES_IN_A_COMMIT = 22, 20
_WRITE = re.compile(r"/api/datasets/([^/]+/[^/]+)/(preupload|commit)/([^/?]+)")


class WritableHub(Hub):
    """Binary files come by LFS, and the others within their commit."""

    def __init__(self):
        super().__init__()
        self.commits = []  # the paths in each
        self.refusals = {}  # by the number of commits made: the statuses of the next answers to one
        hub = self

        class Handler(self.RequestHandlerClass):
            def do_POST(self):
                if self.path.endswith(LFS_BATCH):
                    return self.answer_lfs_batch(json.loads(self.body()))
                if not (found := _WRITE.match(self.path)):
                    return self.do_GET()
                repository, action, branch = found.groups()
                files = hub.revisions[repository][branch][1]
                if action == "preupload":
                    return self._json({"files": [mode_of(each, files) for each in json.loads(self.body())["files"]]})
                _, *added = (json.loads(line)["value"] for line in self.body().splitlines())
                if statuses := hub.refusals.get(len(hub.commits)):
                    return self._send(statuses.pop(), b"", {"RateLimit": '"api";r=0;t=0'})
                new = {each["path"]: self.content_of(each) for each in added}
                if max(entries_in_folders(files | new).values()) > ENTRIES_IN_A_FOLDER:
                    return self._send(400, b"", {"X-Error-Message": "too many files per directory"})
                hub.commits.append(list(new))
                commit = hub.publish(repository, files | new, branch)
                return self._json(
                    {"commitOid": commit, "commitUrl": f"{hub.url}/datasets/{repository}/commit/{commit}"}
                )

        self.RequestHandlerClass = Handler


def mode_of(asked, files):
    is_text, content = base64.b64decode(asked["sample"]).isascii(), files.get(asked["path"])
    oid = content and (hashlib.sha1(b"blob %d\0" % len(content) + content) if is_text else hashlib.sha256(content))
    mode = "regular" if is_text else "lfs"
    return {"path": asked["path"], "uploadMode": mode, "shouldIgnore": False, "oid": oid and oid.hexdigest()}


def entries_in_folders(files):
    """Without the overflow's subfolders, of which there are 256 on any scale."""
    places = (entry["path"].rpartition("/") for entry in _entries(files))
    return Counter(folder for folder, _, name in places if len(name) != 2)


def publish_there(*arguments):
    publish_hub.FILES_IN_A_FOLDER, publish_hub.FILES_IN_A_COMMIT = ENTRIES_IN_A_FOLDER - 2, FILES_IN_A_COMMIT
    with redirect_stdout(said := io.StringIO()), redirect_stderr(said):
        return call_main("publish", *arguments, "--expose-text"), said.getvalue()


@pytest.fixture(scope="module")
def hub():
    with WritableHub() as hub:
        yield hub


@pytest.fixture(scope="module")
def publish(hub, tmp_path_factory):
    with client_of(hub.environment(tmp_path_factory.mktemp("hf"))) as process:

        def call(*arguments, code=0):
            hub.commits.clear()
            ended, said = process.submit(publish_there, *arguments).result()
            assert ended == code and "bug" not in said, said
            return said

        yield call


def read_back(source, url, path):
    node = RunFolder(path, source.signed)
    mirrors = Mirrors(node, MirrorChoices(given=(url,)), Downloads(None, node.store))

    async def no_peers():
        raise PeerFailed("no live peer has it")

    async def fetch_all():
        for blob in source.files:
            await mirrors.fetch(blob, no_peers, peers_have_it=False)

    uvloop.run(fetch_all())
    return all(map(node.store.has, source.files))


def test_a_run_goes_in_few_commits_and_within_the_limit_on_a_folder(cli, hub, publish, trained_run, copy, tmp_path):
    run, target, url = (
        copy(trained_run),
        "hf://datasets/ada/runs@data/one",
        f"{hub.url}/datasets/ada/runs/resolve/data/one",
    )
    hub.publish("ada/runs", {"README.md": b"Runs"}, "data")
    hub.refusals = {1: [429, 429]}
    assert f"--public-url {url} " in publish(run, target) and hub.refusals == {1: []}
    sent = [path for commit in hub.commits for path in commit]
    assert len(sent) == len(set(sent)) > 3 * ENTRIES_IN_A_FOLDER and sent[-1] == "one/manifest"
    assert len(hub.commits) <= len(sent) // FILES_IN_A_COMMIT + 4 and any("/overflow/blobs/" in each for each in sent)
    assert "uploaded 0 of" in publish(run, target) and not hub.commits
    assert "now names" in publish(run, target, "--public-url", url) and len(hub.commits) == 1
    assert read_back(RunFolder.open(run), url, tmp_path / "node")

    for name, content in hub.revisions["ada/runs"]["data"][1].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    page = (REPOSITORY / "docs/guide/data.md").read_text()
    subprocess.run(re.search("^find overflow.*", page, re.MULTILINE)[0], shell=True, cwd=tmp_path / "one", check=True)
    assert "shards are not here" not in cli("verify", tmp_path / "one").out
    assert digests_of(tmp_path / "one") == digests_of(run)


def test_it_goes_on_where_an_earlier_version_filled_the_folder_and_after_a_break(hub, publish, trained_run, tmp_path):
    source = RunFolder.open(trained_run)
    earlier = {f"blobs/{blob.id}": source.store.get(blob) for blob in list(dict.fromkeys(source.files))[:10]}
    earlier |= {f"blobs/{number:064x}": b"an older state" for number in range(ENTRIES_IN_A_FOLDER - len(earlier))}
    hub.publish("ada/full", earlier)
    hub.refusals = {1: [403]}
    assert "hf auth login" in publish(trained_run, "hf://datasets/ada/full", code=1)
    (first,) = hub.commits
    publish(trained_run, "hf://datasets/ada/full")
    assert {*earlier, *first}.isdisjoint(path for commit in hub.commits for path in commit)
    assert read_back(source, f"{hub.url}/datasets/ada/full/resolve/main", tmp_path / "node")


def test_a_place_that_cannot_be_used_gets_its_remedy_and_no_commit(hub, publish, trained_run):
    hub.publish("ada/taken", {"manifest": b"of another run"})
    for name, words in [("ada/taken", "another run"), ("ada/absent", "Make the repository"), ("ada", "OWNER/NAME")]:
        assert words in publish(trained_run, f"hf://datasets/{name}", code=1) and not hub.commits
