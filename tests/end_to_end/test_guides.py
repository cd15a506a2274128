"""Runs the manual's commands in their order, with the `tiny` preset and on loopback. Also checks its links."""

import re
import shlex
import shutil
import signal

import pytest

from tests.support import REPOSITORY
from tests.support.processes import LOOPBACK, free_port, wait_until

GUIDES = ["README.md", *(f"docs/{name}.md" for name in ("volunteering", "organising", "monitoring", "using"))]
SMALL = {"demo": "tiny", "consumer": "tiny"}
SIGNS_OF_LIFE = {"join": ("has our", "outside its hours", "The run is complete"), "dashboard": ("Training loss",)}


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)
    lines = (line for block in blocks for line in block.splitlines() if line.startswith("dipaco-peer "))
    return [shlex.split(line, comments=True)[1:] for line in lines]


class Reader:
    """Types each line, with what earlier ones printed in place of ADDR and WORD."""

    def __init__(self, cli, swarm):
        self._cli, self._swarm = cli, swarm
        self._meanings = {**SMALL, "9464": free_port().rpartition("/")[2]}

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
            self._stop(process)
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
        assert process.popen.wait(60) in (0, 130), process.output


@pytest.mark.parametrize("page", [*GUIDES, "docs/troubleshooting.md"])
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


def test_every_link_in_the_manual_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}

    for page in [*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page.name}: {file}#{anchor}"
