"""Runs the guides' commands in order, with the `tiny` preset and on loopback, and checks the manual's references."""

import ast
import io
import json
import re
import shlex
import shutil
import signal
from unittest.mock import patch

import pytest

from tests.support import REPOSITORY
from tests.support.pretrained import save_source
from tests.support.processes import LOOPBACK, digests_of, free_port, wait_until

GUIDES = ("volunteering", "organising", "monitoring", "using", "serving", "troubleshooting")
PAGES = [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/**/*.md")]
SMALL = {"demo": "tiny", "consumer": "tiny"}
SIGNS_OF_LIFE = {
    "join": ("has our", "outside its hours", "The run is complete"),
    "dashboard": ("Training loss",),
    "serve": ("To try it",),
}


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    lines = (line for block in blocks for line in block.splitlines() if line.startswith("dipaco-peer "))
    return [shlex.split(line, comments=True)[1:] for line in lines]


class Reader:
    """Types each line, with what earlier ones printed in place of ADDR and WORD."""

    def __init__(self, cli, swarm, meanings=(), may_stop=lambda: True):
        self._cli, self._swarm, self._may_stop = cli, swarm, may_stop
        self._meanings = {**SMALL, "8000": "0", "9464": free_port().rpartition("/")[2], **dict(meanings)}

    @property
    def address(self):
        return self._meanings["ADDR"]

    def type(self, command, *words):
        words = [self._meanings.get(word, word) for word in words]
        listen = free_port() if command == "bootstrap" else LOOPBACK
        words = [listen if "PUBLIC_IP" in word else word for word in words]
        words += ["--host-maddrs", listen] * (command in ("join", "bootstrap", "doctor") and bool(words))
        if command == "bootstrap":
            self._bootstrap(words)
        elif command in SIGNS_OF_LIFE:
            process = self._swarm.start(command, command, *words)
            wait_until(lambda: any(sign in process.output for sign in (*SIGNS_OF_LIFE[command], "error:")), command)
            wait_until(lambda: process.popen.poll() is not None or self._may_stop(), f"what {command} is to do")
            self._stop(process)
        elif command == "chat":
            with patch("sys.stdin", io.StringIO("The history of\n")):
                assert self._cli(command, *words).out
        elif command == "invite":
            self._meanings["WORD"] = self._cli(command, *words).out.split()[-1]
        else:
            self._cli(command, *words)

    def _bootstrap(self, words):
        if "--initial-peers" in words:  # on another machine
            words += ["--state-dir", "elsewhere"]
        else:
            for process in self._swarm.processes:
                self._stop(process)
        process = self._swarm.start("bootstrap", "bootstrap", *words)
        process.wait_for("dipaco-peer join")
        self._meanings["ADDR"] = re.search(r"dipaco-peer join --initial-peers (\S+)", process.output)[1]

    def _stop(self, process):
        if process.popen.poll() is None:
            process.signal(signal.SIGINT)
        assert process.popen.wait() in (0, 130), process.output


@pytest.mark.parametrize("page", ["README.md", *(f"docs/guide/{name}.md" for name in GUIDES)])
def test_a_guides_commands_work(page, cli, swarm, corpus, make_run, tmp_path, monkeypatch):
    commands = [each for each in commands_in(page) if each[0] != "demo"]  # it has a long test of its own
    shutil.copytree(corpus.parent, tmp_path / "texts")
    shutil.copytree(make_run(), tmp_path / "run")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    reader = Reader(cli, swarm)
    if not any(each[0] == "bootstrap" for each in commands):
        reader.type("bootstrap", "run")
    assert commands
    for command in commands:
        reader.type(*command)


def test_the_commands_of_the_guide_to_fine_tuning_work(cli, swarm, documents, tmp_path, monkeypatch):
    save_source(tmp_path / "base", "llama", documents, max_position_embeddings=256)
    for name, texts in {"chats": documents[:60], "more-chats": documents[60:70]}.items():
        rows = ({"prompt": text[:60], "completion": text[60:120]} for text in texts)
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    meanings = {"model.init_from=HuggingFaceTB/SmolLM2-135M-Instruct": "model.init_from=base"}
    reader = Reader(cli, swarm, meanings, may_stop=lambda: digests_of(tmp_path / "tuning"))  # a round for `pull`
    for command in commands_in("docs/guide/fine-tuning.md"):
        if command[0] == "pull":  # it goes by heartbeats, which may be older than that round
            swarm.wait_for_status(reader.address, lambda seen: seen["modules"][0]["round"], "a heartbeat")
        reader.type(*command)
    assert digests_of(tmp_path / "tuned") and (tmp_path / "model/model.safetensors").exists()


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"


def test_the_paths_and_benchmarks_that_the_manual_names_exist():
    text = "".join(page.read_text() for page in PAGES)
    paths = re.findall(r"`((?:dipaco|tests|benchmarks|configs|deploy|examples)/[\w/.-]*)`", text)
    modules = re.findall(r"(?:`|NAME=)(quality|speed|swarm)\.(\w+)", (REPOSITORY / "docs/results.md").read_text())
    assert paths and modules
    paths += [f"benchmarks/{folder}/{name}.py" for folder, name in modules]
    assert [path for path in paths if not (REPOSITORY / path).exists()] == []


def test_the_pages_that_the_product_names_exist():
    files = [file for pattern in ("dipaco/**/*.py", "configs/*", "deploy/*") for file in REPOSITORY.glob(pattern)]
    pages = {page for file in files for page in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert pages and [page for page in pages if not (REPOSITORY / page).exists()] == []


def test_the_members_that_the_architecture_page_names_exist():
    trees = [ast.parse(file.read_text()) for file in REPOSITORY.glob("dipaco/**/*.py")]
    classes = [each for tree in trees for each in tree.body if isinstance(each, ast.ClassDef)]
    known = {f"{owner.name}.{each.name}" for owner in classes for each in owner.body if hasattr(each, "name")}
    fields = [(owner, each) for owner in classes for each in owner.body if isinstance(each, ast.AnnAssign)]
    known |= {f"{owner.name}.{each.target.id}" for owner, each in fields}
    named = re.findall(r"`([A-Z]\w+\.\w+)`", (REPOSITORY / "docs/design/architecture.md").read_text())
    assert named and [name for name in named if name not in known] == []
