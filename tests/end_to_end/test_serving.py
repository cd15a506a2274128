"""`serve` beside a real swarm."""

import re
import signal

import pytest

from tests.support.commands import BRIEF
from tests.support.openai_client import client_of
from tests.support.processes import wait_until


@pytest.mark.long
def test_it_follows_a_bootstrap_nodes_folder_a_volunteers_and_pulls_across_a_split(make_run, swarm, tmp_path):
    run = make_run(*BRIEF, "training.tokens_per_path=4096", "growth.at=[0.5]", "training.round_seconds=2")
    _, address = swarm.bootstrap(run)

    def served(name, folder, *flags):
        process = swarm.start(name, "serve", folder, "--port", 0, "--refresh", 1, *flags)
        process.wait_for("To try it")
        return process, client_of(re.search(r" at (http://\S+)", process.output)[1])

    def text_of(client):
        model = client.models.list().data[0].id
        return client.completions.create(model=model, prompt="def main(", seed=1).choices[0].text

    servers = [served("beside", run), served("pulling", tmp_path / "pulled", "--initial-peers", address)]
    (before,) = {text_of(client) for _, client in servers}
    volunteer = swarm.join("volunteer", address)
    volunteer.finish()
    for _, client in servers:
        wait_until(lambda c=client: [each.trained_tokens >= 4096 for each in c.models.list()] == [True] * 5, "the end")
    (after,) = {text_of(client) for _, client in servers}
    assert after != before
    servers.append(served("at-home", volunteer.home))
    path = servers[-1][1].models.list().data[-1].id.partition(":")[2]
    asked = {"prompt": "def main(", "seed": 1}
    ours = servers[-1][1].completions.create(model=f"volunteer:{path}", **asked)
    assert ours.choices == servers[0][1].completions.create(model=f"run:{path}", **asked).choices
    for process, _ in servers:
        process.signal(signal.SIGINT)
        process.finish()
        assert "Traceback" not in process.output
