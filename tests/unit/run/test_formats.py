"""What a later version writes is told apart from damage, and a reader that can't use it asks for an upgrade."""

import json

import pytest

from dipaco.dht.requests import Hello
from dipaco.dht.wire import parse_request
from dipaco.run.certificates import Certificate, Invitation
from dipaco.run.errors import DipacoError, Invalid, TooNew
from dipaco.run.folder import RunFolder
from dipaco.run.heartbeat import Heartbeat
from dipaco.run.manifest import Manifest
from dipaco.run.messages import Commit, Contribution, Partial
from dipaco.run.policy import Amendment
from dipaco.run.schema import hash_of
from dipaco.run.signed import FORMAT_VERSION, open_signed, sign
from dipaco.storage.logs import load_or_set_aside
from tests.support.protocol_world import MODULE, ORGANISER, small_run

RUN = small_run()


def signed_text(kind, body, version=FORMAT_VERSION):
    start, content = f"dipaco/{version} {kind} {ORGANISER.id}", json.dumps(body)
    signature = ORGANISER.sign(f"{start}\n{content}".encode()).hex()
    return f"{start} {signature}\n{content}"


def test_wire_kinds_are_fixed_whatever_the_classes_are_called():
    schemas = Manifest, Amendment, Invitation, Certificate, Heartbeat, Contribution, Partial, Commit
    kinds = "manifest amendment invitation card heartbeat contribution partial commit"
    assert [each.KIND for each in schemas] == kinds.split()

    class Renamed(Certificate):
        pass

    text = sign(ORGANISER, Renamed(run=RUN.id, member=ORGANISER.id, name="Ada")).text
    assert open_signed(Certificate, text).body.name == "Ada"


@pytest.mark.parametrize(("section", "name", "value"), [("training", "novelty", 1), ("outer", "payload", "1bit")])
def test_a_manifest_with_a_later_setting_or_choice_asks_for_an_upgrade(cli, tmp_path, section, name, value):
    body = RUN.body.model_dump(mode="json")
    body["config"][section][name] = value
    (tmp_path / "manifest").write_text(signed_text("manifest", body))
    message = cli("status", tmp_path, code=1).err
    assert f"{section}.{name}" in message and "Upgrade dipaco-peer" in message and "malformed" not in message


def test_a_wrong_value_is_still_malformed():
    with pytest.raises(Invalid, match="malformed") as refusal:
        open_signed(Manifest, signed_text("manifest", RUN.body.model_dump(mode="json") | {"created_ms": -1}))
    assert not isinstance(refusal.value, TooNew)


def test_heartbeats_and_requests_may_gain_fields():
    body = {"run": RUN.id, "expires_ms": 1, "role": "volunteer", "novelty": [1]}
    assert open_signed(Heartbeat, signed_text("heartbeat", body)).body.role == "volunteer"
    request = json.dumps({"request": {"kind": "hello", "novelty": 1}}).encode()
    assert parse_request(bytes([FORMAT_VERSION]) + request) == Hello()


@pytest.mark.parametrize(
    ("version", "kind", "words"),
    [(1, "hello", "you 1. Upgrade dipaco-peer"), (99, "hello", "its owner"), (FORMAT_VERSION, "novelty", "its owner")],
)
def test_whichever_side_is_older_is_told_to_upgrade(version, kind, words):
    with pytest.raises(Invalid, match=words):
        parse_request(bytes([version]) + json.dumps({"request": {"kind": kind}}).encode())


def test_a_node_never_discards_what_a_later_version_stored(tmp_path):
    folder, later = RunFolder(tmp_path, RUN, discard_damaged=True), FORMAT_VERSION + 1
    head = folder.module_folder(MODULE) / "head"
    head.parent.mkdir(parents=True)
    head.write_text(signed_text("commit", {}, later))
    with pytest.raises(DipacoError, match="Upgrade"):
        load_or_set_aside(folder, MODULE)
    text = signed_text("amendment", {"run": RUN.id, "term": 0, "novelty": 1})
    amendment = tmp_path / "amendments" / hash_of(text)
    amendment.parent.mkdir()
    amendment.write_text(text)
    with pytest.raises(DipacoError, match="Upgrade"):
        folder.stored_amendments()
    (evidence := tmp_path / "evidence" / "key").parent.mkdir()
    evidence.write_text(json.dumps({"texts": ["a"], "novelty": 1}))
    with pytest.raises(DipacoError, match="Upgrade"):
        folder.stored_evidence()
    assert head.exists() and amendment.exists() and evidence.exists()
