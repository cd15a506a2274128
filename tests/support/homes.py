"""A sealed internet with a public node and homes behind routers."""

import pytest

from dipaco.dht import reachability, relay, upkeep
from dipaco.dht import reachability as dialback
from dipaco.dht import relay as leases
from tests.support.residents import sealed_town

PORT = 41337
FIXED_PORT = f"/ip4/0.0.0.0/tcp/{PORT}"


@pytest.fixture
def town(tmp_path, monkeypatch):
    monkeypatch.setattr(dialback, "CONNECT_SECONDS", 0.7)
    monkeypatch.setattr(relay, "LEASE_FRAME_SECONDS", 0.2)
    monkeypatch.setattr(leases, "ASK_AGAIN_SECONDS", 0.5)
    monkeypatch.setattr(upkeep, "REDIAL_SECONDS", 0.5)
    monkeypatch.setattr(reachability, "RETRY_SECONDS", 0.3)
    with sealed_town(tmp_path) as town:
        yield town
