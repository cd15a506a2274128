"""`generate`."""

import io
import unicodedata
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np
import pytest
import torch

from dipaco.model import sampling
from dipaco.model.sampling import Sampling, sample
from dipaco.run.errors import DipacoError, Missing, safe_lines
from dipaco.run.folder import RunFolder
from dipaco.run.token_marks import NOT_A_TARGET
from dipaco.workflows import generate as generating
from dipaco.workflows.generate import before_any, continue_text, continue_tokens
from dipaco.workflows.load_model import open_model

NEVER = -1  # no token
GREEDY = Sampling(temperature=0)


@pytest.fixture
def routed(trained_run):
    routed = open_model(RunFolder.open(trained_run), torch.device("cpu"))
    routed.load_path(0)
    return routed


@pytest.fixture
def prompt(routed, documents):
    return routed.tokenizer.encode(documents[:1])[0].tolist()


def test_the_cache_changes_no_logits_and_each_token_is_read_once_until_the_window_jumps(routed, prompt):
    network, calls = routed.model.network, []
    hook = network.register_forward_hook(
        lambda _, __, given, output: calls.append((given["input_ids"].shape[1], output.logits[0, -1])), with_kwargs=True
    )
    tokens = prompt[:60] + list(sample(routed.model, prompt[:60], 8, NEVER, Sampling()))
    hook.remove()
    assert [read for read, _ in calls] == [60, 1, 1, 1, 1, 32, 1, 1]
    for end, (_, logits) in enumerate(calls, 60):
        window = torch.tensor([tokens[0 if end <= 64 else 33 : end]])
        assert torch.allclose(logits, network(window).logits[0, -1], atol=1e-4)


def test_each_option_takes_effect(routed, prompt):
    def written(sampling, stop=NEVER):
        return list(sample(routed.model, prompt[:100], 12, stop, sampling))

    usual, likeliest = written(Sampling()), written(GREEDY)
    assert usual == written(Sampling()) != likeliest
    assert written(Sampling(seed=1)) != usual != written(Sampling(top_k=0))
    for narrow in (Sampling(top_k=1), Sampling(top_p=1e-9), Sampling(temperature=1e-320)):
        assert written(narrow) == likeliest
    assert len(set(written(replace(GREEDY, repetition_penalty=1000)))) == 12 > len(set(likeliest))
    assert written(replace(GREEDY, presence_penalty=2)) != likeliest != written(replace(GREEDY, frequency_penalty=2))
    assert written(Sampling(), stop=usual[5]) == usual[: usual.index(usual[5])]


@pytest.fixture
def turning(routed, documents, monkeypatch):
    """A prompt that the model is made to continue with another kind of text, to the end of the first window.

    Also gives that whole text, and the logits of each later token. As in a warm start, attention reaches further back.
    """
    others = (each[:53] for each in routed.tokenizer.encode([text[:600] for text in documents[::3]]) if len(each) > 53)
    start, draw, later = next(others)[:12], sampling._draw, []
    texts = (np.concatenate([start, each]) for each in others)
    text = next(each.tolist() for each in texts if routed.route([each]) != routed.route([start]))

    def scripted(logits, tokens, *rest):
        if len(tokens) < len(text):
            return text[len(tokens)]
        later.append(logits)
        return draw(logits, tokens, *rest)

    monkeypatch.setattr(sampling, "_draw", scripted)
    monkeypatch.setattr(sampling, "window_for", lambda *_: 100)
    return start, text, later


def written_and_afresh(routed, turning, prompt, path=None):
    """Returns the paths that wrote, and checks the text after the window against the last of them, run afresh."""
    _, text, later = turning
    later.clear()
    written = continue_tokens(routed, prompt, len(text) - len(prompt) + 6, GREEDY, path)
    whole, logits = "".join(written.pieces), torch.cat(later).float()
    tokens = text + logits.argmax(-1).tolist()
    routed.load_path(written.paths[-1])
    afresh = routed.model.network(torch.tensor([tokens[:-1]])).logits[0, len(text) - 1 :]
    assert len(logits) == 6 and torch.allclose(logits, afresh, atol=1e-4)
    assert whole == routed.tokenizer.decode(tokens[len(prompt) :])
    return written.paths


def test_the_path_changes_with_the_kind_of_text_and_goes_on_as_if_it_had_read_it_all(routed, turning):
    start, text, _ = turning
    assert written_and_afresh(routed, turning, start) == routed.route([start, np.array(text)])


def test_a_named_path_and_a_conversations_never_change(routed, turning):
    start, (first,) = turning[0], routed.route([turning[0]])
    assert written_and_afresh(routed, turning, start, first) == [first]
    assert written_and_afresh(routed, turning, start | NOT_A_TARGET) == [first]


def test_a_text_stays_with_its_path_if_the_next_has_been_cleared_away(routed, turning):
    (first,) = routed.route([turning[0]])

    def load_path(path):
        routed.load_path(path)
        if path != first:
            raise Missing("it is gone")

    assert written_and_afresh(replace(routed, load_path=load_path), turning, turning[0]) == [first]


@pytest.mark.parametrize(
    ("stop", "shown"),
    [([], ["ab", "cd", "e"]), (["bcd"], ["a"]), (["bx", "ef"], ["a", "bcd", "e"]), (["d", "c"], ["ab"]), (["a"], [])],
)
def test_a_stop_string_ends_the_text_and_no_part_of_it_is_shown(stop, shown):
    assert list(before_any(stop, ["ab", "cd", "e"])) == shown


def test_a_character_that_spans_tokens_comes_whole(routed):
    text = "naïve 日本語 🙂 end"
    start, rest = (each.tolist() for each in routed.tokenizer.encode(["é", text]))
    pieces = list(routed.tokenizer.decode_as_they_come(start, rest))
    assert "".join(pieces) == text and "🙂" in pieces and len(pieces) < len(rest)


def test_a_short_prompt_takes_the_routers_path_unless_one_is_named(cli, trained_run, routed):
    (path,) = routed.route(routed.tokenizer.encode(["def"]))
    names = [each.name for each in RunFolder.open(trained_run).topology.paths]
    result = cli("generate", trained_run, "def", "--tokens", 10, "--seed", 3)
    text = "".join(continue_text(routed, "def", 10, Sampling(seed=3), path).pieces)
    assert (result.err, result.out) == (f"Path {names[path]}:\n", safe_lines(f"def{text}\n"))
    assert (
        cli("generate", trained_run, "def", "--tokens", 1, "--path", names[path - 1]).err
        == f"Path {names[path - 1]}:\n"
    )


def test_text_is_shown_as_it_is_sampled_and_cannot_steer_the_terminal(cli, trained_run, routed, monkeypatch, capsys):
    shown = []

    def scripted(*_):
        for part in ("one", "\x1b[2J\r\x9b", "\nthree"):
            yield from routed.tokenizer.encode([part])[0].tolist()
            shown.append(capsys.readouterr().out)

    monkeypatch.setattr(generating, "sample", scripted)
    cli("generate", trained_run, "Say ")
    assert shown == ["Say one", "?[2J??", "\nthree"]


def test_every_scripts_spaces_and_joiners_are_kept_and_what_reorders_text_is_not(cli, trained_run):
    kept = "one\u3000two\xa0three\u200cfour\u202f! \U0001f469\u200d\U0001f52c \u200b\u2060\xad\u200f \U0001fae8"
    assert cli("generate", trained_run, kept, "--tokens", 1).out.startswith(kept)
    everything = "".join(map(chr, range(0x110000))).replace("\t", "").replace("\n", "")
    shown = set(safe_lines(everything))
    assert not {"Cc", "Cs", "Zl", "Zp"} & set(map(unicodedata.category, shown))
    assert not {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"} & set(
        map(unicodedata.bidirectional, shown)
    )
    assert all(each in shown for each in everything if each.isprintable() or unicodedata.category(each) == "Zs")


@pytest.mark.parametrize(("encoding", "start"), [("latin-1", b"caf\xe9 ??"), ("ascii", b"caf? ??")])
def test_a_terminal_that_lacks_a_character_gets_a_substitute(cli, trained_run, encoding, start):
    with redirect_stdout(terminal := io.TextIOWrapper(io.BytesIO(), encoding)):
        cli("generate", trained_run, "café 日本", "--temperature", 100, "--top-k", 0, "--tokens", 30)
    assert terminal.buffer.getvalue().startswith(start)


def test_a_diverged_path_is_named_as_such(routed, prompt):
    routed.model.network.lm_head.weight.data.fill_(torch.nan)
    with pytest.raises(DipacoError, match="diverged"):
        next(sample(routed.model, prompt, 1, NEVER, GREEDY))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([""], "The prompt is empty"),
        (["caf\udce9"], "not UTF-8"),
        (["def", "--top-p", "0"], "--top-p can't be 0.0"),
        (["def", "--top-p", "1.5"], "--top-p can't be 1.5"),
        (["def", "--seed", 2**64], "--seed can't be"),
        (["def", "--path", "2,0"], "no path '2,0'. Give --path one of: 0,0  0,1  1,0  1,1"),
    ],
)
def test_bad_input_gets_one_message_and_no_text(cli, trained_run, arguments, message):
    result = cli("generate", trained_run, *arguments, code=1)
    assert not result.out and result.err.count("\n") == 1 and message in result.err
