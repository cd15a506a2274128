"""The demo's children: why one stopped, and that none is left running."""

import asyncio
import os
import subprocess
import sys

import psutil
import pytest
import uvloop

from dipaco.cli import demo_process
from dipaco.cli.demo_process import running
from tests.support.processes import wait_until
from tests.support.slow_swarm import alive

DEAF = ["sh", "-c", "trap '' TERM; echo ready; exec sleep 300"]
FAILING = """
from argparse import Namespace
from dipaco.cli.main import say_last, set_up_logs

set_up_logs(arguments := Namespace(debug=False, log_format="json", ends_quietly=False))
say_last(arguments, "error: The cause.\\nThe remedy.", failed=True)
"""
PARENT = """
import asyncio, os, pathlib, sys, uvloop
from dipaco.cli.demo_process import running

async def main():
    log = pathlib.Path(sys.argv[1])
    async with running("one", ["sleep", "300"], os.environ, log), running("two", ["sleep", "300"], os.environ, log):
        print(flush=True)
        await asyncio.Event().wait()

uvloop.run(main())
"""


def failure_of(words, log):
    async def run():
        async with running("volunteer 1", words, os.environ, log) as child:
            await child.process.wait()
            return str(child.failure())

    return uvloop.run(run())


def test_a_node_that_fails_is_quoted_from_its_json_log(tmp_path):
    failure = failure_of([sys.executable, "-c", FAILING], tmp_path / "log")
    assert failure == "The demo's volunteer 1 stopped early. Its last words: The cause.\nThe remedy."


@pytest.mark.parametrize("last", ["Segmentation fault", "139", "{}", ""])
def test_last_words_that_are_no_log_record_are_quoted_as_they_are(last, tmp_path):
    assert failure_of(["sh", "-c", f"echo '{last}' >&2"], tmp_path / "log").endswith(f"Its last words: {last}")


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_child_that_wont_stop_is_killed(interrupted, tmp_path, monkeypatch):
    monkeypatch.setattr(demo_process, "STOP_SECONDS", 300 if interrupted else 0)

    async def run():
        try:
            async with running("deaf", DEAF, os.environ, tmp_path / "log") as child:
                await child.process.stdout.readline()
                if interrupted:  # while the block's end waits for the child
                    asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
        except asyncio.CancelledError:
            return "interrupted", child.process.returncode
        return "ended", child.process.returncode

    assert uvloop.run(run()) == ("interrupted" if interrupted else "ended", -9)


def test_the_children_end_when_the_demo_is_killed(tmp_path):
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path / "log"], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        assert sum(each.name() == "sleep" for each in children) == 2
        parent.kill()
    wait_until(lambda: not any(map(alive, children)), "its children to end")
