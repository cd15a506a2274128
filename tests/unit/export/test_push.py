"""`export --push`, to a stand-in for the hub on loopback."""

import json
import re
import socket
from dataclasses import dataclass, field

import pytest
from huggingface_hub import ModelCard, close_session, constants
from transformers import AutoModelForCausalLM

from dipaco import api
from dipaco.run.folder import RunFolder
from dipaco.run.keys import short
from tests.support.hub import LFS_BATCH, Hub, _entries

TOKEN, NAME = "hf_for_tests", "someone/model"
_MODEL = re.compile(r"/api/models/([^/]+/[^/?]+)(?:/(\w+))?")


@dataclass
class Stored:
    private: bool
    files: dict = field(default_factory=dict)

    @property
    def card(self):
        return ModelCard(self.files.get("README.md", b"---\n---\n").decode(), ignore_metadata_errors=True)


class ModelsHub(Hub):
    """Weights come by LFS, and the other files within their commit."""

    def __init__(self):
        super().__init__()
        self.models, self.takes_commits = {}, True
        hub = self

        class Handler(self.RequestHandlerClass):
            def do_GET(self):
                name, action = found.groups() if (found := _MODEL.match(self.path)) else (None, None)
                if not (model := hub.models.get(name)):
                    return self._fail(404, "RepoNotFound")
                if action == "tree":
                    return self._json(_entries(model.files))
                card, files = model.card.data.to_dict(), [{"rfilename": each} for each in model.files]
                stated = {"cardData": card, "tags": card.get("tags", []), "siblings": files}
                return self._json({"id": name, "private": model.private, **stated})

            def do_POST(self):
                first, *others = map(json.loads, self.body().splitlines())
                if self.headers.get("Authorization") != f"Bearer {TOKEN}":
                    return self._fail(401, "")
                if self.path == "/api/repos/create":
                    name = f"{first['organization']}/{first['name']}"
                    hub.models.setdefault(name, Stored(first.get("private") or first.get("visibility") == "private"))
                    return self._json({"url": f"{hub.url}/{name}"})
                if self.path == "/api/validate-yaml":
                    return self._json({})
                if self.path.endswith(LFS_BATCH):
                    return self.answer_lfs_batch(first)
                name, action = _MODEL.match(self.path).groups()
                if action == "preupload":
                    return self._json({"files": [each | mode_of(each["path"]) for each in first["files"]]})
                return self.commit(name, others) if hub.takes_commits else self._fail(403, "")

            def commit(self, name, changes):
                files = hub.models[name].files
                for key, value in ((each["key"], each["value"]) for each in changes):
                    if key == "deletedFile":
                        del files[value["path"]]
                    else:
                        files[value["path"]] = self.content_of(value)
                self._json({"commitOid": "0" * 40, "commitUrl": f"{hub.url}/{name}/commit/{'0' * 40}"})

        self.RequestHandlerClass = Handler


def mode_of(path):
    return {"uploadMode": "lfs" if path.endswith((".safetensors", ".gguf")) else "regular", "shouldIgnore": False}


@pytest.fixture
def hub(monkeypatch):
    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments):
        return look_up(host, *arguments) if host == "127.0.0.1" else pytest.fail(f"It looked up {host}.")

    with ModelsHub() as hub:
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        for setting in "HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_TELEMETRY":
            monkeypatch.setattr(constants, setting, True)
        for setting in "HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN":
            monkeypatch.setattr(constants, setting, False)
        close_session()
        yield hub
        close_session()


def test_it_is_private_and_its_card_has_the_base_its_licence_the_figures_and_the_contributors(
    cli, hub, trained_run, tmp_path, monkeypatch
):
    for module in "export", "model_card":
        monkeypatch.setattr(f"dipaco.workflows.{module}.base_on_hub", lambda _: "a/base")
    licence = b'---\nlicense: other\nlicense_name: "<b>x\\ntags: y"\nlicense_link: LICENSE\n---\n'
    hub.models["a/base"] = Stored(False, {"README.md": licence})
    said = cli("export", trained_run, "--push", NAME, "--out", out := tmp_path / "out").out
    model, run = hub.models[NAME], api.Run(trained_run)
    assert model.private and f"{hub.url}/{NAME}" in said and "private" in said
    assert model.files == {file.name: file.read_bytes() for file in out.iterdir()}
    data, text = model.card.data, model.card.text
    assert (data.base_model, data.license, data.license_name, data.tags) == (
        "a/base",
        "other",
        "<b>x\ntags: y",
        ["dipaco", f"dipaco-run-{RunFolder.open(trained_run).id[:12]}"],
    )
    assert data.license_link == f"{hub.url}/a/base/blob/main/LICENSE" and "<b>" not in text
    assert f"| This model | {run.evaluate().perplexity_each_window:.2f} |" in text
    assert f"| The starting model | {run.evaluate(milestone=0).perplexity:.2f} |" in text
    assert f"{short(RunFolder.open(trained_run).signed.signer)} | 40,960 |" in text


def test_a_push_replaces_the_last_export_and_keeps_the_owners_licence_and_files(hub, trained_run, tmp_path):
    run = api.Run(trained_run)
    hub.models[NAME] = model = Stored(False, {"README.md": b"---\nlicense: mit\n---\n"})
    run.export(push=NAME, public=True, evaluate=False)
    model.files["notes.txt"] = b"mine"
    run.export("0,1", push=NAME, public=True, evaluate=False)
    assert "modeling_dipaco.py" not in model.files and model.files["notes.txt"] and model.card.data.license == "mit"
    for name, content in model.files.items():
        (tmp_path / name).write_bytes(content)
    assert AutoModelForCausalLM.from_pretrained(tmp_path).lm_head.weight.equal(run.load_path("0,1")[0].lm_head.weight)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--push a/open", "is public. Add --public"),
        ("--push a/other --public", "is private. Leave out --public"),
        ("--push a/other", "not an export's"),
        ("--push a/older", "not an export's of this run"),
        ("--push model", "Give --push OWNER/NAME"),
        ("--push a/b..c", "Give --push OWNER/NAME"),
        ("--push a/new --format peft", "has no adapters"),
        ("--public --out new", "Add --push"),
        ("", "Give --out"),
    ],
)
def test_a_refusal_changes_nothing(cli, hub, trained_run, words, message):
    def models():
        files, card = {"model.safetensors": b"theirs"}, b"---\ntags: [dipaco, dipaco-run-0123456789ab]\n---\n"
        return {
            "a/open": Stored(False),
            "a/other": Stored(True, files),
            "a/older": Stored(True, files | {"README.md": card}),
        }

    hub.models = models()
    assert message in cli("export", trained_run, *words.split(), code=1).err and hub.models == models()


def test_a_failed_push_says_how_to_log_in_and_keeps_the_folder(cli, hub, trained_run, tmp_path, monkeypatch):
    words, hub.takes_commits = ("export", trained_run, "--push", NAME, "--no-eval", "--out", tmp_path / "out"), False
    with monkeypatch.context() as patch:
        patch.setenv("HF_TOKEN", "hf_another")
        assert "hf auth login" in cli(*words, code=1).err and not any(tmp_path.iterdir())
    assert f"hf upload {NAME} {tmp_path / 'out'}" in cli(*words, code=1).err
    assert (tmp_path / "out/model.safetensors").exists() and not hub.models[NAME].files
