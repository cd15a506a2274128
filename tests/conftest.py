import gc
import json
import os
import shutil
from dataclasses import dataclass

import platformdirs
import pytest
from hypothesis import settings

from dipaco.cli.defaults import FROM_ENVIRONMENT, variable_of
from dipaco.cli.demo_text import write_python_text
from dipaco.run.base_cache import CACHE_VARIABLE
from tests.support.commands import BRIEF, call_main
from tests.support.processes import Swarm
from tests.support.remembering import remembering_tokenizers
from tests.support.slow_swarm import SlowSwarm

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=100, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports make little garbage
    try:
        return (yield)
    finally:
        gc.freeze()  # or each full collection would walk all that torch imported
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """No test touches the user's own keys or state."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(HOME=str(home), XDG_CONFIG_HOME=str(home / "config"), XDG_DATA_HOME=str(home / "data"))
    os.environ[CACHE_VARIABLE] = str(home / "bases")
    for flag in FROM_ENVIRONMENT:
        os.environ.pop(variable_of(flag), None)
    os.environ["DIPACO_COMPILE"] = "never"  # runs that a test stops early are declared long


@pytest.fixture(scope="session", autouse=True)
def remembered_tokenizers():
    with remembering_tokenizers():
        yield


@pytest.fixture(autouse=True)
def no_bootstrap_node_known():
    """Copies of a run share its id, so a command would find the nodes of earlier tests."""
    shutil.rmtree(platformdirs.user_data_path("dipaco") / "served", ignore_errors=True)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    file = tmp_path_factory.mktemp("corpus") / "python.jsonl"
    write_python_text(file, 1_200_000)
    return file


@pytest.fixture(scope="session")
def documents(corpus):
    return [json.loads(line)["text"] for line in corpus.read_text().splitlines()]


@dataclass
class Result:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, which saves importing torch each time."""

    def call(*arguments, code=0):
        capsys.readouterr()
        result = Result(call_main(*arguments), *capsys.readouterr())
        assert result.code == code, result.err
        return result

    return call


@pytest.fixture(scope="session")
def make_run(corpus, tmp_path_factory):
    """A `tiny` run with some settings changed. Each call gives a new copy, as `bootstrap` writes to its DIR."""
    made = {}

    def make(*changes):
        if changes not in made:
            made[changes] = tmp_path_factory.mktemp("init") / "run"
            overrides = [word for change in changes for word in ("--set", change)]
            assert call_main("init", made[changes], "--config", "tiny", "--data", corpus, *overrides) == 0
        return shutil.copytree(made[changes], tmp_path_factory.mktemp("copy") / "run")

    return make


@pytest.fixture(scope="session")
def trained_run(make_run, tmp_path_factory):
    """`BRIEF`, trained."""
    folder = shutil.copytree(make_run(*BRIEF), tmp_path_factory.mktemp("trained") / "run")
    assert call_main("train", folder) == 0
    return folder


@pytest.fixture
def copy(tmp_path):
    return lambda folder, name="run": shutil.copytree(folder, tmp_path / name)


@pytest.fixture
def assert_learned(cli):
    def check(start, pulled):
        cli("verify", pulled)
        assert json.loads(cli("status", pulled, "--json").out)["complete"]
        scored = (cli("eval", *model, "--json") for model in ((start, "--milestone", 0), (pulled,)))
        before, after = (json.loads(each.out)["perplexity"] for each in scored)
        assert after < 0.8 * before

    return check


@pytest.fixture
def swarm(tmp_path):
    with Swarm(tmp_path) as swarm:
        yield swarm
    swarm.show_output()  # pytest shows it if the test failed


@pytest.fixture
def slow_swarm(tmp_path):
    with SlowSwarm(tmp_path) as swarm:
        yield swarm
    swarm.show_output()
