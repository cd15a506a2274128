"""A base on the hub, through the real client and a stand-in on loopback."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from unittest import mock

import pytest

from dipaco.run.base_cache import CACHE_VARIABLE
from dipaco.run.base_model import BaseFiles, HubFiles
from dipaco.run.errors import DipacoError
from dipaco.run.local_base import base_paths, pin_base
from dipaco.run.pretrained import WEIGHTS
from dipaco.run.store import CHUNK_BYTES
from tests.support.bases import BLOB, CONTENT, base_of
from tests.support.hub_client import client_of
from tests.support.model_hub import ModelHub

NAMES = (f"org/model-{number}" for number in count())


def in_client(environment, function, *arguments):
    """Returns the result or the refusal."""
    with mock.patch.dict(os.environ, environment):
        try:
            return function(*arguments)
        except DipacoError as error:
            return str(error)


def obtain(path, pinned):
    """Returns whether the run may serve it."""
    (base := base_of(path, pinned)).obtain()
    assert base_paths(pinned)[0].read_bytes() == CONTENT
    return base.may_serve(BLOB)


def obtain_twice_at_once(path, pinned):
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(obtain, [path] * 2, [pinned] * 2))


def pin(path, name, offline=False):
    from huggingface_hub import constants, hf_hub_download

    file = type(path)(hf_hub_download(name, WEIGHTS))
    with mock.patch.object(constants, "HF_HUB_OFFLINE", offline):
        pinned = pin_base([file], path)
    assert base_paths(pinned)[0].samefile(file) and not path.exists()
    return pinned


def obtain_with_waits(path, pinned):
    with mock.patch.object(time, "sleep") as sleep:
        return obtain(path, pinned), sleep.call_count


@pytest.fixture(scope="module")
def hub():
    with ModelHub() as hub:
        hub.tokens.add("allowed")
        yield hub


@pytest.fixture(scope="module")
def client(hub, tmp_path_factory):
    with client_of(hub.environment(tmp_path_factory.mktemp("hf")) | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "0"}) as process:
        yield process


@pytest.fixture
def call(hub, client, tmp_path):
    def call(function, *arguments, cache="cache", token=""):
        environment = {CACHE_VARIABLE: str(tmp_path / cache), "HF_TOKEN": token}
        return client.submit(in_client, environment, function, tmp_path / "run", *arguments).result()

    hub.downloads.clear()
    return call


@pytest.fixture
def publish(hub):
    def publish(content=CONTENT, gated=False, said_gated=False):
        commit = hub.publish(name := next(NAMES), {WEIGHTS: content})
        hub.gated.update([name] * gated)
        origin = HubFiles(repository=name, commit=commit, names=(WEIGHTS,), gated=said_gated)
        return BaseFiles(weights=(BLOB,), hub=origin)

    return publish


def sent(hub):
    return [size for _, size in hub.downloads]


def test_the_pinned_commit_is_fetched_once_however_many_want_it(hub, call, publish):
    pinned = publish()
    hub.publish(pinned.hub.repository, {WEIGHTS: b"a later version"})
    assert call(obtain_twice_at_once, pinned) == [True, True] and call(obtain, pinned) is True
    assert sent(hub) == [BLOB.size]


def test_a_download_goes_on_after_a_break_and_after_a_failure(hub, call, publish):
    pinned, hub.cuts[:] = publish(), [CHUNK_BYTES + 9, CHUNK_BYTES + 9, 9]
    assert "Check the connection" in call(obtain, pinned)
    assert call(obtain, pinned) is True and sent(hub)[-1] == CHUNK_BYTES + 5


def test_a_wrong_start_that_another_source_left_is_fetched_again(call, publish, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / f"{BLOB.id}.part").write_bytes(b"?" * 2 * CHUNK_BYTES)
    assert call(obtain, publish()) is True


def test_a_rate_limit_is_waited_out(hub, call, publish):
    pinned = publish()
    hub.limits[pinned.hub.repository] = 2, {"Retry-After": "30"}
    assert call(obtain_with_waits, pinned) == (True, 2)


@pytest.mark.parametrize("content", [CONTENT[::-1], CONTENT[:-1], 3 * CONTENT], ids=["other", "short", "long"])
def test_the_hash_and_the_size_decide(call, publish, tmp_path, content):
    assert "on the hub that is not the run's" in call(obtain, publish(content))
    assert [file.suffix for file in (tmp_path / "cache").iterdir()] == [".lock"]


def test_a_gated_base_takes_the_users_own_access_and_is_never_served(call, publish):
    pinned = publish(gated=True, said_gated=True)
    for token in ("", "another"):
        assert f"/{pinned.hub.repository}, or ask its owner, then log in" in call(obtain, pinned, token=token)
    assert call(obtain, pinned, token="allowed") is False


def test_a_manifest_that_calls_a_gated_base_open_gets_neither_the_token_nor_the_files(call, publish):
    lie = publish(gated=True, said_gated=False)
    assert "HTTP 403" in call(obtain, lie, token="allowed")
    assert call(pin, lie.hub.repository, token="allowed").gated
    assert call(obtain, lie, token="allowed") is False
    assert call(obtain, lie, cache="one that links to the hub's", token="allowed") is False


def test_a_base_is_open_only_if_the_hub_says_so_and_the_hubs_cache_is_reused(hub, call, publish):
    pinned = publish()
    assert call(pin, pinned.hub.repository, True).gated
    assert call(pin, pinned.hub.repository) == pinned and call(obtain, pinned) is True
    assert call(obtain, pinned, cache="another") is True and sent(hub) == [BLOB.size]
