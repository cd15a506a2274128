"""An adapter run's base gets to those whose caches are empty. Every machine has caches of its own."""

import json
import os
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import safetensors.numpy
import uvloop

from dipaco.dht.addresses import peer_of
from dipaco.dht.requests import GetBlob
from dipaco.dht.wire import Refused
from dipaco.monitoring.observer import observing
from dipaco.run.base_cache import CACHE_VARIABLE
from dipaco.run.folder import RunFolder
from dipaco.run.store import HASH_BYTES
from tests.support import hooks
from tests.support.commands import call_main
from tests.support.mirror_servers import serve  # noqa: F401
from tests.support.model_hub import ModelHub
from tests.support.pretrained import save_sharded_source, save_source, settings, write_openings
from tests.support.processes import PATIENCE_SECONDS, digests_of, run_folder_of, wait_until
from tests.support.ranks import environments, errors_of, finish

ADAPTERS = ("model.adapter_rank=2", "model.experts=[1]", "training.inner_steps=2", "training.tokens_per_path=2048")
ENDLESS = (*ADAPTERS, "training.tokens_per_path=100000000")


@pytest.fixture(scope="module")
def source(documents, tmp_path_factory):
    return save_sharded_source(tmp_path_factory.mktemp("source"), documents)


@pytest.fixture(scope="module")
def text(documents, tmp_path_factory):
    return write_openings(tmp_path_factory.mktemp("text") / "text.jsonl", documents)


def init_words(folder, source, text, *changes):
    return "init", folder, "--config", "tiny", "--data", text, *settings(f"model.init_from={source}", *changes)


@pytest.fixture(scope="module")
def from_a_folder(source, text, tmp_path_factory):
    folder = tmp_path_factory.mktemp("init") / "run"
    assert call_main(*init_words(folder, source, text, *ADAPTERS)) == 0
    return folder


@pytest.fixture
def on(tmp_path):
    """Processes that start in its block have that machine's caches."""

    def machine(name, **more):
        caches = {CACHE_VARIABLE: str(tmp_path / f"{name}-bases"), "HF_HOME": str(tmp_path / f"{name}-hf")}
        return patch.dict(os.environ, caches | more)

    return machine


@pytest.fixture
def hub(source, swarm, tmp_path):
    swarm.cold = True  # a fork would keep the hub's address that its parent saw
    with ModelHub() as hub, patch.dict(os.environ, hub.environment(tmp_path), HF_HUB_DISABLE_IMPLICIT_TOKEN="0"):
        hub.publish("org/model", {file.name: file.read_bytes() for file in source.iterdir()})
        yield hub


def with_base_weights(source, *folders):
    """The files that hold the start of one of the base's matrices."""
    tensors = (each for file in source.glob("*.safetensors") for each in safetensors.numpy.load_file(file).values())
    starts = [each.tobytes()[:64] for each in tensors if each.ndim == 2]
    contents = {file: file.read_bytes() for folder in folders for file in folder.rglob("*") if file.is_file()}
    return {file for file, content in contents.items() if any(start in content for start in starts)}


def weights_sent(hub):
    return sum(size for path, size in hub.downloads if path.endswith(".safetensors"))


def addresses_of_volunteers(status):
    online = (peer for peer in status["peers"] if peer["online"] and peer["role"] == "volunteer")
    return [address for peer in online for address in peer["addresses"][:1]]


def failure_of(process):
    return errors_of([process])[0]


def test_a_folders_base_comes_from_peers_and_is_in_no_other_file(from_a_folder, source, copy, swarm, on, cli, tmp_path):
    run, pulled = copy(from_a_folder), tmp_path / "pulled"
    with on("founder"):
        founder, address = swarm.bootstrap(run)
    with on("volunteer"):
        volunteer = swarm.join("volunteer", address)
    volunteer.finish()
    with on("reader"):
        swarm.start("reader", "pull", pulled, "--initial-peers", address).finish()
    founder.kill()  # its files come and go
    assert digests_of(pulled) == digests_of(run_folder_of(volunteer)) != {}
    assert with_base_weights(source, founder.home, volunteer.home, pulled) == set((pulled / "base").iterdir())
    with on("a third"):
        cli("verify", pulled)
        cli("generate", pulled, "def", "--tokens", 2)
        (file := next((pulled / "base").iterdir())).unlink()
        assert f"fault: {file} is missing" in cli("verify", pulled, code=1).err


def test_join_names_the_packages_before_it_fetches_anything(from_a_folder, copy, swarm, on, tmp_path):
    lacking = partial(hooks.without_packages, "peft", "bitsandbytes")
    _, address = swarm.bootstrap(copy(from_a_folder), prepare=lacking)
    with on("volunteer"):
        volunteer = swarm.join("volunteer", address, prepare=lacking)
    assert "pip install" in (error := failure_of(volunteer)) and error.endswith(" peft bitsandbytes")
    assert not (tmp_path / "volunteer-bases").exists() and not (volunteer.home / "runs").exists()


@pytest.mark.long
def test_volunteers_pass_the_base_on_once_the_organiser_has_gone(source, text, swarm, on, cli, tmp_path):
    cli(*init_words(tmp_path / "run", source, text, *ENDLESS))
    (base := tmp_path / "run" / "base").rename(tmp_path / "aside")
    with on("founder"):
        founder, address = swarm.bootstrap(tmp_path / "run")
    slowly = partial(hooks.slow_steps, 0.2)
    with on("first"):
        first = swarm.join("first", address, prepare=slowly)
    first.wait_for("nobody gives us the base model")
    swarm.wait_for_status(address, lambda now: "No live node has all of the base" in str(now["alarms"]), "the alarm")
    (tmp_path / "aside").rename(base)
    first.wait_for("has our")
    status = swarm.wait_for_status(address, lambda now: not now["alarms"] and not now["single_copies"], "two copies")
    (theirs,) = addresses_of_volunteers(status)
    founder.kill()
    with on("second"):
        swarm.join("second", theirs + address[address.index("/ticket/") :], prepare=slowly).wait_for("has our")


@pytest.mark.long
def test_a_second_run_reuses_the_cache_and_serves_it(from_a_folder, swarm, on, copy, tmp_path):
    shutil.copytree(from_a_folder / "base", tmp_path / "keeper-bases")  # as another run left it
    before = {file: file.stat().st_mtime_ns for file in (tmp_path / "keeper-bases").iterdir()}
    with on("founder"):
        _, address = swarm.bootstrap(copy(from_a_folder))
    with on("keeper"):
        swarm.bootstrap("--initial-peers", address, name="keeper")
    swarm.wait_for_status(
        address, lambda now: len(now["peers"]) == 2 and not now["single_copies"] and not now["alarms"], "two copies"
    )
    assert before and before == {file: file.stat().st_mtime_ns for file in before}


@pytest.mark.long
def test_a_mirror_gives_the_base(from_a_folder, swarm, on, copy, cli, serve, tmp_path):  # noqa: F811
    run, web = copy(from_a_folder), serve(tmp_path / "site")
    cli("publish", run, web.folder, "--expose-text")
    shutil.rmtree(run / "base")
    with on("founder"):
        _, address = swarm.bootstrap(run)
    with on("volunteer"):
        swarm.join("volunteer", address, "--mirror", web.url).finish()
    assert {blob.id for blob in RunFolder.open(run).manifest.base.weights} <= set(web.files_asked())


@pytest.mark.long
def test_an_open_base_comes_from_the_hub_and_else_from_peers(hub, text, swarm, on, tmp_path):
    run, pulled = tmp_path / "run", tmp_path / "pulled"
    with on("founder"):
        swarm.start("init", *init_words(run, "org/model", text, *ADAPTERS)).finish()
        _, address = swarm.bootstrap(run)
    size = RunFolder.open(run).manifest.base.size
    with on("volunteer"):
        swarm.join("volunteer", address).finish()
    assert weights_sent(hub) == 2 * size and not (run / "base").exists()
    with on("reader"):
        swarm.start("pull", "pull", pulled, "--initial-peers", address).finish()
        (verify := swarm.start("verify", "verify", pulled)).finish()
        assert "wasn't checked" in verify.output
        swarm.start("export", "export", pulled, "--path", 0, "--out", tmp_path / "model").finish()
    assert weights_sent(hub) == 3 * size
    hub.revisions.clear()
    with on("latecomer"):
        swarm.start("pull", "pull", pulled, "--initial-peers", address).finish()
        (verify := swarm.start("verify", "verify", pulled)).finish()
    assert "wasn't checked" not in verify.output and weights_sent(hub) == 3 * size


@pytest.mark.long
def test_a_gated_base_comes_only_from_the_hub(hub, source, text, swarm, on, tmp_path):
    run = tmp_path / "run"
    hub.gated.add("org/model")
    hub.tokens.add("allowed")
    with on("founder", HF_TOKEN="allowed"):
        swarm.start("init", *init_words(run, "org/model", text, *ENDLESS)).finish()
        swarm.start("publish", "publish", run, tmp_path / "site", "--expose-text").finish()
        founder, address = swarm.bootstrap(run)
    with on("allowed", HF_TOKEN="allowed"):
        allowed = swarm.join("allowed", address)
    allowed.wait_for("has our")
    with on("barred"):
        barred = swarm.join("barred", address)
        assert "gives this machine no access. Accept its terms at" in failure_of(barred)
        assert "Joined" not in barred.output
        doctor = swarm.start("doctor", "doctor", "--initial-peers", address, "--state-dir", barred.home)
        doctor.wait_for("gives this machine no access")
    (theirs,) = wait_until(lambda: addresses_of_volunteers(swarm.status(address)), "the volunteer's heartbeat")
    for blob in RunFolder.open(run).manifest.base.weights:
        for node in (address, theirs + address[address.index("/ticket/") :]):
            assert "doesn't have the file" in uvloop.run(refusal_of(node, blob))
    for each in (founder, allowed):  # their files come and go
        each.kill()
    assert not with_base_weights(source, run, tmp_path / "site", founder.home, allowed.home, tmp_path / "barred-bases")


async def refusal_of(address, blob):
    """Asks a node for a file, as one who is admitted."""
    async with observing([address]) as observer:
        await observer.refresh()
        with pytest.raises(Refused) as refusal:
            async with observer.network.ask(peer_of(address), GetBlob(blob=blob, first_chunk=0, chunks=1)) as stream:
                await stream.receive(blob.chunk_count * HASH_BYTES)
    return str(refusal.value)


@pytest.mark.long
def test_a_router_that_reads_the_base_finds_it(source, text, documents, swarm, on, cli, tmp_path):
    run, own = tmp_path / "run", write_openings(tmp_path / "own.jsonl", documents[200:])
    changes = "model.experts=[2]", "router.features=hidden", "data.allow_local=true", "training.tokens_per_path=99840"
    cli(*init_words(run, source, text, *ADAPTERS, *changes))
    with on("a cleared cache"):
        cli("reshard", run, "--offline", "--set", "router.kind=kmeans")
    _, address = swarm.bootstrap(run)
    with on("volunteer"):
        volunteer = swarm.join("volunteer", address, "--data", own)
    volunteer.wait_for("Your text has")
    volunteer.wait_for("has our")


@pytest.mark.long
def test_ranks_on_other_machines_get_the_base(from_a_folder, copy, swarm, on, cli):
    def on_two_machines(name, start):
        ranks = []
        for rank, each in enumerate(environments(2)):
            with on(f"{name}{rank}", **each, DIPACO_BASE_BITS=("16", "4")[rank]):
                ranks.append(start(f"{name}{rank}"))
        finish(ranks)

    trained, served = copy(from_a_folder, "trained"), copy(from_a_folder, "served")
    on_two_machines("train", lambda name: swarm.start(name, "train", trained))
    founder, address = swarm.bootstrap(served)
    on_two_machines("join", lambda name: swarm.join(name, address))
    founder.wait_for("has its final model")
    for folder in (trained, served):
        cli("verify", folder)
        assert json.loads(cli("status", folder, "--json").out)["complete"]


@pytest.mark.long
def test_volunteers_with_unlike_precisions_agree_through_a_split(documents, corpus, swarm, on, cli, tmp_path):
    save_source(tmp_path / "source", "qwen3", documents, hidden_size=64, intermediate_size=64, head_dim=16)
    changes = "model.adapter_rank=4", "model.experts=[1,2]", "growth.at=[0.6]", "training.learning_rate=2e-3"
    changes += "training.inner_steps=8", "training.tokens_per_path=122880"
    cli(*init_words(tmp_path / "run", tmp_path / "source", corpus, *changes))
    founder, address = swarm.bootstrap(tmp_path / "run")
    volunteers, go = [], tmp_path / "go"
    for bits in ("16", "8", "4"):
        with on(bits, DIPACO_BASE_BITS=bits):
            hook = partial(hooks.noting_verdicts, tmp_path / f"{bits}.verdicts", go)
            volunteers.append(swarm.join(bits, address, prepare=hook))
    for each in volunteers:
        each.wait_for("Now training")
    go.touch()
    finish(volunteers, 6 * PATIENCE_SECONDS)
    founder.wait_for("has its final model")
    final, status = digests_of(tmp_path / "run"), swarm.status(address)
    cli("verify", tmp_path / "run")
    assert len(status["paths"]) == 2 and len([peer for peer in status["peers"] if peer["tokens_merged"]]) == 3
    for each in volunteers:
        assert digests_of(run_folder_of(each)).items() <= final.items() and digests_of(run_folder_of(each))
        verdicts = (tmp_path / f"{each.home.name}.verdicts").read_text().split()
        assert "helps" in verdicts and "harms" not in verdicts
        assert "We shun" not in each.output and "refuse this node's work" not in each.output
