"""Models and tokenizers on the hub, through the real client and a stand-in on loopback."""

import json
import os
import socket
from unittest import mock

import pytest

from dipaco.run.errors import DipacoError
from tests.support.hub_client import client_of, read
from tests.support.model_hub import ModelHub, SocksProxy

RATE_LIMIT = {"RateLimit": '"api";r=0;t=41', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}


def start_from(name):
    """Returns the chat template."""
    import torch

    from dipaco.data.tokenizer import Tokenizer
    from dipaco.model.path import PathModel, parameter_shapes
    from dipaco.model.warm_start import load_pretrained
    from dipaco.run.presets import load_config
    from dipaco.run.topology import build_topology

    config = load_config("tiny", [f"model.init_from={name}"])
    topology = build_topology(config, parameter_shapes(config.model))
    load_pretrained(PathModel(config.model, topology, torch.device("cpu")).network, name)
    return Tokenizer.named(name, pretrained=True).markers.chat_templates["default"]


def settings_of(name):
    from dipaco.run.presets import load_config

    tied = ["model.experts=[1]", "model.tie_embeddings=true"]
    return load_config("tiny", [f"model.init_from={name}", *tied], fetch_weights=False).model.family


def read_dataset(name):
    return read(f"hf://{name}-text")[0]


def read_mirror(name):
    from dipaco.workflows.publish_hub import HubTarget

    return HubTarget(f"hf://datasets/{name}").read("chat_template.jinja", 100).decode()


def outcome_of(name, environment=(), use=start_from):
    """In the client's process. Returns the result or the refusal, and each wait that was asked for."""
    from huggingface_hub import close_session

    with mock.patch.dict(os.environ, environment), mock.patch("time.sleep") as sleep:
        close_session()  # a session keeps the proxies that it saw
        try:
            result = use(name)
        except DipacoError as error:
            result = str(error)
    return result, [call.args[0] for call in sleep.call_args_list]


@pytest.fixture(scope="module")
def files(documents, tmp_path_factory):
    from tests.support.pretrained import save_sharded_source

    folder = save_sharded_source(tmp_path_factory.mktemp("source"), documents)
    unwanted = {"pytorch_model.bin": b"", "consolidated.safetensors": b"", "onnx/model.onnx": b""}
    return {file.name: file.read_bytes() for file in folder.iterdir()} | {"chat_template.jinja": b"loaded"} | unwanted


@pytest.fixture(scope="module")
def hub():
    with ModelHub() as hub:
        yield hub


@pytest.fixture(scope="module")
def client(hub, tmp_path_factory):
    with client_of(hub.environment(tmp_path_factory.mktemp("hf"))) as process:
        yield lambda *arguments: process.submit(outcome_of, *arguments).result()


@pytest.fixture
def name(hub, files):
    """Of a model that isn't in the client's cache."""
    hub.limits.clear()
    hub.downloads.clear()
    hub.publish(name := f"an/example-{len(hub.revisions)}", files)
    hub.publish(f"{name}-text", {"a.jsonl": b'{"text": "loaded"}'})
    return name


def test_settings_can_be_checked_without_the_weights(hub, client, files, name):
    tied = json.dumps(json.loads(files["config.json"]) | {"tie_word_embeddings": True}).encode()
    hub.publish(name, files | {"config.json": tied, "adapter_config.json": b'{"r": 8}'})
    assert client(name, (), settings_of) == ("qwen3", [])
    assert hub.downloads and not any("safetensors" in path for path, _ in hub.downloads)


def test_only_the_files_that_a_run_needs_are_fetched_and_from_its_revision(hub, client, files, name):
    hub.publish(name, files | {"chat_template.jinja": b"older"}, "v1")
    assert client(f"{name}@v1") == ("older", [])
    needed = [path for path, content in files.items() if content]
    assert sorted(path for path, _ in hub.downloads) == sorted(needed) and "model.safetensors.index.json" in needed


@pytest.mark.parametrize(
    ("request_", "headers"),
    [
        (r"GET /api/\w+/an/[^/]+$", RATE_LIMIT),
        (r"GET /api/\w+/an/[^/]+$", {"Retry-After": "41"}),
        ("/tree/", RATE_LIMIT),
        ("HEAD .*/config.json", {"Retry-After": "41"}),
        ("HEAD .*/chat_template.jinja", RATE_LIMIT),
        ("GET .*-00001-.*safetensors", RATE_LIMIT),
    ],
)
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, client, name, request_, headers):
    hub.limits[request_] = 3, headers
    result, waits = client(name)
    assert result == "loaded" and set(waits) == {42}


@pytest.mark.parametrize("request_", ["/api/", "/tree/", "chat_template.jinja", "safetensors"])
def test_a_rate_limit_that_lasts_is_named_and_no_file_is_done_without(hub, client, name, request_):
    hub.limits[request_] = 1000, RATE_LIMIT
    assert "held back by the hub's rate limit. Try again later" in client(name)[0]


def test_a_gated_model_an_absent_one_and_an_absent_revision_each_get_their_remedy(hub, client, name):
    assert "Give a branch, a tag or a commit" in client(f"{name}@v9")[0]
    assert "is neither a folder nor on the hub. Check its name" in client("an/absent")[0]
    hub.gated.add(name)
    assert "is gated. Accept its terms on its page on the hub, then log in with `hf auth login`" in client(name)[0]


@pytest.mark.parametrize(
    ("kept", "message"), [("config.json", "weights in a pickle are never read"), ("", "has no config.json")]
)
def test_a_model_in_another_format_gets_its_remedy(hub, client, files, name, kept, message):
    hub.publish(name, {path: content for path, content in files.items() if path == kept or not content})
    assert message in client(name)[0]


every_use = pytest.mark.parametrize("use", [start_from, read_dataset, read_mirror])


@every_use
def test_a_socks_proxy_is_used(hub, client, name, use):
    with SocksProxy(hub) as proxy:
        assert client(name, {"ALL_PROXY": proxy.url, "NO_PROXY": ""}, use)[0] == "loaded"
        assert proxy.connections >= len(hub.downloads) > 0


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ("socks5", "through the proxy in ALL_PROXY"),
        ("http", "through the proxy in ALL_PROXY"),
        ("socks", "ALL_PROXY names a kind of proxy"),
        ("socks4", "Start its address with socks5://"),
    ],
)
@every_use
def test_a_proxy_that_fails_is_named_without_its_password(client, name, scheme, message, use):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"{scheme}://me:secret@127.0.0.1:{closed.getsockname()[1]}"
        result, _ = client(name, {"ALL_PROXY": proxy, "NO_PROXY": ""}, use)
    assert message in result and "secret" not in result and "model.init_from" not in result
