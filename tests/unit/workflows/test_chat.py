"""`chat`, and the model behind it, which follows its folder."""

import io
import shutil

import openai
import pytest
from transformers import AutoTokenizer

from dipaco import api
from dipaco.model.path import PathModel
from dipaco.run.errors import safe_lines
from dipaco.run.folder import RunFolder
from dipaco.storage.logs import load_logs, remove_log, save_log
from dipaco.workflows import generate, live_model
from dipaco.workflows.following import Follower
from dipaco.workflows.live_model import LiveModel, NoSuchPath
from dipaco.workflows.load_model import open_model
from tests.support.chats import chats_of, save_instruct, turns
from tests.support.devices import CPU
from tests.support.openai_client import client_of
from tests.support.pretrained import write_openings
from tests.support.processes import wait_until
from tests.support.source_files import json_lines
from tests.support.terminals import Terminal

GREEDY = api.Sampling(temperature=0)
SHORT = ("training.batch_size=2", "training.inner_steps=2", "training.tokens_per_path=1024", "model.experts=[2]")
ADAPTERS = ("model.adapter_rank=2", "training.learning_rate=0.05", "training.warmup_steps=0")


@pytest.fixture(scope="module")
def tuned(documents, tmp_path_factory):
    """Two paths of adapters, trained on conversations."""
    place = tmp_path_factory.mktemp("tuned")
    save_instruct(place / "source", documents)
    (place / "messages.jsonl").write_text(json_lines({"messages": chat} for chat in chats_of(documents)))
    changes = [f"model.init_from={place / 'source'}", "model.context=256", *ADAPTERS, *SHORT]
    run = api.init(place / "run", api.load_config("tiny", changes), [place / "messages.jsonl"], "cpu")
    run.train()
    return run


@pytest.fixture
def prompts(tuned, monkeypatch):
    """Makes the model say "Yes" and end its turn, and collects what it was asked."""
    tokenizer, asked = AutoTokenizer.from_pretrained(tuned.folder.with_name("source")), []
    reply = tokenizer("Yes\x1b<|im_end|>more").input_ids
    monkeypatch.setattr(generate, "sample", lambda _, prompt, *__: asked.append(tokenizer.decode(prompt)) or reply)
    return asked, lambda chat: tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)


@pytest.fixture
def typing(monkeypatch):
    return lambda text: monkeypatch.setattr("sys.stdin", io.StringIO(text))


def of_each_path(run, documents):
    questions = [chat[0]["content"] for chat in chats_of(documents)]
    return dict(zip(run.route(questions), questions, strict=True))


def test_a_conversation_has_its_history_the_template_and_the_path_of_its_first_words(
    cli, tuned, documents, prompts, typing
):
    (one, first), (other, second) = of_each_path(tuned, documents).items()
    typing(f"{first}\n\n{second}\n/new\n{second}\n/new\na\\\nb\n/quit\nunread\n")
    result, (asked, templated) = cli("chat", tuned.folder, "--system", "Be brief."), prompts
    chats = turns(first), turns(first, "Yes\x1b", second), turns(second), turns("a\nb")
    assert asked == [templated([{"role": "system", "content": "Be brief."}, *each]) for each in chats]
    assert result.out == "Yes?\n" * 4 and "base model" not in result.err
    assert [line[5:-1] for line in result.err.splitlines() if line.startswith("Path")][:3] == [one, one, other]


def test_a_long_conversation_loses_its_oldest_turns_and_keeps_its_path(tuned, documents, prompts):
    (one, first), (_, second) = of_each_path(tuned, documents).items()
    chat, (asked, templated) = tuned.chat(), prompts
    for message in [first, *[second] * 5]:
        reply = chat.send(message)
        assert (reply.read(), reply.paths, reply.finish_reason) == ("Yes\x1b", [one], "stop")
        assert reply.prompt_tokens <= 192
    assert len(chat.history) == 12 and asked[-1] in [templated(chat.history[at:-1]) for at in (2, 4, 6, 8, 10)]


def test_the_server_answers_through_the_template(tuned, documents, prompts):
    (one, first), (_, second) = of_each_path(tuned, documents).items()
    chat, (asked, templated) = turns(first, "No", second), prompts
    with tuned.serve(port=0) as url, client_of(url) as client:
        answer = client.chat.completions.create(model="run", messages=[{"role": "developer", "content": "Hm"}, *chat])
        with pytest.raises(openai.BadRequestError, match="doesn't write the user's words"):
            client.chat.completions.create(model="run", messages=[{"role": "system", "content": "Hm"}])
    assert asked == [templated([{"role": "system", "content": "Hm"}, *chat])] and answer.paths == [one]
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Yes\x1b", "stop")


def test_a_template_whose_process_has_ended_fails_one_message_only(tuned, prompts):
    chat = tuned.chat()
    chat._model._tokenizer.chat.template._process._process.kill()
    with pytest.raises(api.DipacoError, match="ends the process"):
        chat.send("Why?")
    assert chat.send("Why?").read() == "Yes\x1b"


def test_a_warm_start_on_plain_text_answers_with_its_sources_template_unless_raw(tuned, documents, prompts, tmp_path):
    changes = [f"model.init_from={tuned.folder.with_name('source')}", "model.context=128", "model.experts=[1]"]
    data = write_openings(tmp_path / "text.jsonl", documents, 60)
    run, (asked, templated) = api.init(tmp_path / "run", api.load_config("tiny", changes), [data], "cpu"), prompts
    assert [run.chat(raw=raw).send("Why?").read() for raw in (False, True)] == ["Yes\x1b"] * 2
    assert asked == [templated(turns("Why?")), "Why?"]


def test_adapters_are_swapped_on_one_base(tuned, monkeypatch):
    model, expected = LiveModel(Follower(tuned.folder), CPU), []
    routed = open_model(RunFolder.open(tuned.folder), CPU)
    for path in 0, 1:
        expected.append("".join(generate.continue_text(routed, "def f(", 12, GREEDY, path).pieces))
    monkeypatch.delattr(PathModel, "load_base")
    found = [model.reply(model.encode("def f("), 12, GREEDY, path).read() for path in ("0", "1", "0")]
    assert found == [*expected, expected[0]] and expected[0] != expected[1]


def test_a_base_model_says_so_and_continues_all_the_text(cli, trained_run, typing):
    typing("def f(\n\nclass\n")
    result = cli("chat", trained_run, "--tokens", 5, "--temperature", 0)
    routed, text, shown = open_model(RunFolder.open(trained_run), CPU), "", ""
    for line in "def f(", "", "class":
        text += "\n" * bool(text and line and not text.endswith("\n")) + line
        text += (more := "".join(generate.continue_text(routed, text, 5, GREEDY).pieces))
        shown += f"{line}{more}\n"
    assert result.out == safe_lines(shown) and "This is a base model: it continues your text" in result.err


def test_bad_input_gets_one_message(cli, trained_run, tmp_path, typing):
    typing("caf\udce9\n")
    assert "not UTF-8" in cli("chat", trained_run, code=1).err
    assert "no path '2,0'" in cli("chat", trained_run, "--path", "2,0", code=1).err
    assert "holds no run" in cli("chat", tmp_path, code=1).err


@pytest.mark.parametrize("paths", [0, 1, 4])
def test_recent_paths_are_kept_within_the_cap(trained_run, monkeypatch, paths):
    follower, reads, read = Follower(trained_run), [], live_model._read
    cap = paths * 4 * sum(slot.size for slot in follower.latest.folder.topology.slots)
    model = LiveModel(follower, CPU, cap)
    monkeypatch.setattr(live_model, "_read", lambda *arguments: reads.append(1) or read(*arguments))
    for _ in range(2):
        reads.clear()
        texts = {model.reply(model.encode("def"), 8, api.Sampling(), path).read() for path in ("0,0", "1,1")}
        assert len(texts) == 2 and model.cache.size_bytes <= cap
    assert bool(reads) == (paths < 4)


def test_a_reply_keeps_its_weights_while_the_folder_moves_on_and_the_next_gets_the_new(trained_run, copy):
    folder = RunFolder.open(copy(trained_run))
    logs = load_logs(folder)
    for log in logs.values():
        save_log(folder, log.prefix(8), log)
    chat = api.Run(folder.path).chat(tokens=40, sampling=GREEDY)
    model, early = chat._model, chat.send("def").read()
    next(reply := model.reply(model.encode("def"), 40, GREEDY))
    for log in logs.values():
        save_log(folder, log, log.prefix(8))
    assert model.follower.look().fingerprint != reply.fingerprint and reply.read() == early
    chat.clear()
    assert chat.send("def").read() == api.Run(trained_run).chat(tokens=40, sampling=GREEDY).send("def").read() != early

    latest = model.follower.latest
    (folder.module_folder(next(iter(logs))) / "head").write_text("damaged")
    assert model.follower.look() is latest


def test_a_volunteers_state_folder_answers_with_the_paths_that_it_holds(trained_run, documents, tmp_path):
    run = RunFolder.open(trained_run)
    folder = RunFolder.open(shutil.copytree(trained_run, tmp_path / "runs" / run.id[:32]))
    (held,) = (path for path in run.topology.paths if path.name == "1,0")
    for module in run.modules.keys() - set(held.modules):
        remove_log(folder, module)
    model = LiveModel(Follower(tmp_path), CPU)
    assert len(set(api.Run(trained_run).route(documents[::20]))) > 1
    assert {model.reply(model.encode(text), 1, GREEDY).paths[0] for text in documents[::20]} == {"1,0"}
    with pytest.raises(NoSuchPath, match="lacks modules of path 0,0"):
        model.reply(model.encode("def"), 1, GREEDY, "0,0")
    folder.store.remove([folder.manifest.router.id])
    with pytest.raises(api.DipacoError, match=r"lacks the run's tokenizer or router.*--initial-peers"):
        Follower(tmp_path)


@pytest.mark.long
def test_at_a_terminal_ctrl_c_stops_a_reply_and_ctrl_d_leaves(trained_run):
    with Terminal("chat", trained_run, "--tokens", 1_000_000, "--temperature", 0) as terminal:
        terminal.wait_for("base model", "\n>")
        terminal.press("def\r")
        wait_until(lambda: b"Path" in terminal.everything, "a reply")
        terminal.press("\x03")
        terminal.wait_for("Stopped. Ctrl-D leaves.", "\n> ")
        terminal.press("\x04")
        assert terminal.popen.wait() == 0 and terminal.is_as_it_was
