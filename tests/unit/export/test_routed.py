"""The whole model in `transformers`, against `eval` and `generate`."""

import json
import os
import subprocess
import sys
from itertools import permutations

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TokenizersBackend
from transformers.dynamic_module_utils import get_imports

from dipaco import api
from dipaco.data.conversation import Conversation
from dipaco.export.modeling_dipaco import DiPaCoForCausalLM
from dipaco.model.sampling import Sampling
from dipaco.routing.scoring import first_scored
from dipaco.run.folder import RunFolder
from dipaco.run.token_marks import ids_of
from dipaco.workflows.generate import continue_text
from dipaco.workflows.load_model import open_model
from tests.support import REPOSITORY
from tests.support.chats import chats_of, save_instruct, turns
from tests.support.devices import CPU
from tests.support.exports import ADAPTERS, trained, tuned
from tests.support.pretrained import SOURCES
from tests.support.source_files import json_lines

WITH_LOGITS = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True, "eos_token_id": None}


def exported(run, out, **options):
    run.export(None, out, **options)
    return DiPaCoForCausalLM.from_pretrained(out).requires_grad_(False)


@pytest.fixture(scope="module")
def out(trained_run, tmp_path_factory):
    api.Run(trained_run, "cpu").export(None, out := tmp_path_factory.mktemp("whole") / "out")
    return out


@pytest.fixture(scope="module")
def model(out):
    return DiPaCoForCausalLM.from_pretrained(out).requires_grad_(False)


@pytest.fixture(scope="module")
def tokenizer(out):
    return TokenizersBackend.from_pretrained(out)


@pytest.fixture(scope="module")
def texts(trained_run, documents):
    """Each goes on from one path's text to another's."""
    some = [each[:600] for each in documents[::3] if len(each) > 600]
    by_path = dict(zip(api.Run(trained_run, "cpu").route(some), some, strict=True))
    return [first[:120] + then for first, then in permutations(by_path.values(), 2)]


@pytest.fixture(scope="module")
def rows(tokenizer, texts):
    return tokenizer(texts).input_ids


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


def losses_of(model, ids):
    ids = torch.tensor(ids)
    logits = model(ids[None]).logits[0, :-1].float()
    return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").numpy()


def assert_scores_as_eval(model, folder, texts, **options):
    routed = open_model(RunFolder.open(folder), CPU, **options)
    documents, used = routed.tokenizer.encode(texts), set()
    for document, scored in zip(documents, routed.routed(documents), strict=True):
        ids, first = ids_of(document).tolist(), first_scored(document) - 1
        np.testing.assert_allclose(losses_of(model, ids)[first:], scored.each_window, atol=2e-4)
        used |= set(model.paths_of(ids)[first:])
    assert len(used) > 1


def assert_generates_as_it_scores(model, ids):
    """Within the first window, where both read the same tokens."""
    written = model.generate(torch.tensor([ids]), **WITH_LOGITS)
    assert_close(torch.cat(written.logits), model(written.sequences).logits[0, len(ids) - 1 : -1])


def test_each_token_has_the_loss_that_eval_gives_it(model, trained_run, texts, rows):
    assert any(len(set(model.paths_of(ids)[31:])) > 1 for ids in rows)
    assert_scores_as_eval(model, trained_run, texts)


def test_every_expert_is_written_once(out, trained_run):
    topology, stored = RunFolder.open(trained_run).topology, load_file(out / "model.safetensors")
    size = sum(each.numel() for name, each in stored.items() if not name.startswith("router."))
    assert size == sum(topology.slots[slot].size for slot in topology.modules().values())


def test_no_token_changes_a_prediction_before_it(model, rows):
    assert {path for ids in rows for path in model.paths_of(ids)[:31]} == {model.config.default_path}
    for ids, other in zip(rows[:3], rows[3:], strict=False):
        whole, paths = model(torch.tensor([ids])).logits[0], model.paths_of(ids)
        assert all(model.paths_of(ids[:cut] + other)[:cut] == paths[:cut] for cut in range(1, 140))
        for cut in 5, 31, 32, 64, 65:
            assert_close(model(torch.tensor([ids[:cut] + other])).logits[0, :cut], whole[:cut])


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_that_mixes_paths_gives_each_row_its_own_logits(model, tokenizer, rows, side):
    rows = [ids[: 10 + 13 * at] for at, ids in enumerate(rows)]
    batch = tokenizer.pad({"input_ids": rows}, padding_side=side, return_tensors="pt")
    for ids, logits, real in zip(rows, model(**batch).logits, batch.attention_mask.bool(), strict=True):
        assert_close(logits[real], model(torch.tensor([ids])).logits[0])
    alone = torch.tensor(rows[-1:])
    assert model(alone, labels=alone).loss.item() == pytest.approx(losses_of(model, rows[-1]).mean(), rel=1e-5)


def test_generate_changes_path_and_keeps_a_cache(model, tokenizer, rows):
    moved = [ids for ids in rows if model.paths_of(ids)[31] != model.config.default_path]
    assert_generates_as_it_scores(model, moved[0][:30])
    prompts, read = [moved[0][:60], moved[1][:30], rows[0][:3]], []
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    with model.network.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel())):
        together = torch.stack(model.generate(**batch, **WITH_LOGITS).logits, 1)
    assert len(read) == 24 and 18 <= read.count(1) < 21
    for ids, logits in zip(prompts, together, strict=True):
        assert_close(logits, torch.cat(model.generate(torch.tensor([ids]), use_cache=False, **WITH_LOGITS).logits))
    beams = (model.generate(**batch, num_beams=2, max_new_tokens=3, use_cache=each) for each in (True, False))
    assert torch.equal(*beams)
    with pytest.raises(ValueError, match="only `generate` keeps one"):
        model(**batch, use_cache=True)


def test_it_writes_what_the_command_does_also_beyond_the_context(model, trained_run, rows):
    routed = open_model(RunFolder.open(trained_run), CPU)
    prompt = routed.tokenizer.decode(rows[1][:32])
    written = model.generate(torch.tensor([rows[1][:32]]), max_new_tokens=70, repetition_penalty=2.0)
    ours = "".join(continue_text(routed, prompt, 70, Sampling(temperature=0, repetition_penalty=2)).pieces)
    assert routed.tokenizer.decode(written[0].tolist()) == prompt + ours


def test_a_conversation_on_adapters_keeps_the_path_of_the_users_words(documents, tmp_path):
    save_instruct(tmp_path / "source", documents).half().save_pretrained(tmp_path / "source")
    chats = chats_of(documents)
    (data := tmp_path / "chats.jsonl").write_text(json_lines({"messages": chat} for chat in chats))
    changes = f"model.init_from={tmp_path / 'source'}", "model.context=128", "model.experts=[2]", *ADAPTERS
    run = trained(tmp_path, data, *changes)
    model, chats = exported(run, tmp_path / "out"), [*chats[:12], turns("Why?", documents[0][:300], "And?", "No.")]
    assert_scores_as_eval(model, run.folder, list(map(Conversation, chats)))
    tokenizer = TokenizersBackend.from_pretrained(tmp_path / "out")
    for ids in tokenizer.apply_chat_template(chats[:4]).input_ids:
        paths = model.paths_of(ids)
        assert all(model.paths_of(ids[:cut]) == paths[:cut] for cut in range(1, len(ids)))
    assert_generates_as_it_scores(model, tokenizer.apply_chat_template(chats[0][:1]).input_ids)


@pytest.mark.long
def test_a_conversation_in_the_default_template_is_routed_too(documents, tmp_path):
    chats = chats_of(documents)
    (data := tmp_path / "chats.jsonl").write_text(json_lines({"messages": chat} for chat in chats))
    run = trained(tmp_path, data, "model.experts=[2]", "seed_model.steps=0", "model.vocabulary=300")
    model, system, tool = (
        exported(run, tmp_path / "out"),
        {"role": "system", "content": documents[0][:99]},
        {"a": "b" * 50},
    )
    for before, tools in ([], []), ([system], []), ([], [tool]):
        assert_scores_as_eval(model, run.folder, [Conversation([*before, *chat], tools) for chat in chats[::4]])


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {"intermediate_size": 24, "num_key_value_heads": 2, "num_local_experts": 4}),
        ("gemma2", {"intermediate_size": 24, "num_key_value_heads": 2, "head_dim": 4, "sliding_window": 20}),
        ("gpt_neox", {"intermediate_size": 24, "rotary_pct": 0.5}),
    ],
)
def test_adapters_on_another_family_export_whole_and_by_path(documents, tmp_path, monkeypatch, family, settings):
    monkeypatch.setitem(SOURCES, family, settings)
    run, ids = tuned(tmp_path, documents, family, *ADAPTERS), list(range(1, 40))
    model = exported(run, tmp_path / "out")
    assert_scores_as_eval(model, run.folder, [each[:150] for each in documents[:200:20]])
    assert_generates_as_it_scores(model, ids[:30])
    run.export(run.paths[model.paths_of(ids)[-1]], tmp_path / "path")
    assert (
        load_file(tmp_path / "path/model.safetensors").keys() == load_file(tmp_path / "source/model.safetensors").keys()
    )
    alone = AutoModelForCausalLM.from_pretrained(tmp_path / "path", dtype=torch.float32).requires_grad_(False)
    np.testing.assert_allclose(losses_of(alone, ids)[31:], losses_of(model, ids)[31:], atol=0.08)


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", ["router.features=hidden"]),
        ("llama", ["router.features=hidden", *ADAPTERS]),
        ("mistral", ["router.features=embeddings"]),
        ("qwen2", ["router.features=tokens", "model.embedding=frozen"]),
        ("qwen3", ["router.kind=random"]),
        ("gpt2", ["model.experts=[2,2]", "model.embedding=shared", "model.private_blocks=[0]"]),
        ("gpt2", ["router.features=documents", *ADAPTERS]),
    ],
)
def test_every_family_and_router_scores_as_eval_does(documents, texts, tmp_path, family, changes):
    run, ids = tuned(tmp_path, documents, family, *changes), list(range(1, 99))
    model = exported(run, tmp_path / "out")
    assert_scores_as_eval(model, run.folder, [*texts[:3], *(each[:150] for each in documents[:200:20])])
    assert_generates_as_it_scores(model, ids[:30])
    model.save_pretrained(tmp_path / "again")
    again = DiPaCoForCausalLM.from_pretrained(tmp_path / "again", dtype=torch.bfloat16).requires_grad_(False)
    assert losses_of(again, ids).mean() == pytest.approx(losses_of(model, ids).mean(), rel=0.01)


@pytest.mark.long
def test_each_path_stops_early_by_itself(trained_run, texts, tmp_path):
    model = exported(api.Run(trained_run, "cpu"), tmp_path / "out", early_stop=True)
    assert_scores_as_eval(model, trained_run, texts, early_stop=True)


@pytest.mark.long
def test_a_run_that_will_split_again_has_its_present_paths(make_run, texts, tmp_path):
    run = api.Run(make_run("growth.experts=[[1,2]]", "growth.at=[0.5]"), "cpu")
    model = exported(run, tmp_path / "out")
    assert model.config.path_names == run.paths and len(run.paths) == 2
    assert_scores_as_eval(model, run.folder, texts)


WITHOUT_DIPACO = """
import json, sys
sys.modules["dipaco"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
for folder in sys.argv[2:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True).float()
    inputs = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)(sys.argv[1], return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=5)
    print(json.dumps([model(**inputs).logits[0, -1].tolist(), written[0].tolist(), inputs.input_ids.tolist()]))
"""


def assert_loads_without_dipaco(folders, text, home, **environment):
    environment = os.environ | {"HF_HOME": str(home), "HF_HUB_OFFLINE": "1", **environment}
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_DIPACO, text, *folders], env=environment)
    for folder, line in zip(folders, printed.splitlines(), strict=True):
        (logits, written, ids), model = json.loads(line), DiPaCoForCausalLM.from_pretrained(folder).float()
        assert_close(torch.tensor(logits), model(torch.tensor(ids)).logits[0, -1])
        assert written == model.generate(torch.tensor(ids), max_new_tokens=5)[0].tolist()


def test_its_code_needs_only_torch_and_transformers(out):
    assert set(get_imports(out / "modeling_dipaco.py")) - sys.stdlib_module_names == {"torch", "transformers"}


@pytest.mark.long
def test_it_loads_where_dipaco_cannot_be_imported(out, texts, tmp_path):
    assert_loads_without_dipaco([out], texts[0], tmp_path)


@pytest.mark.long
@pytest.mark.skipif("TRANSFORMERS_4" not in os.environ, reason="`make test-long` installs it, and names its folder")
def test_it_gives_the_same_under_transformers_4(out, documents, texts, tmp_path):
    for name, changes in ("tied", ()), ("adapters", ADAPTERS):
        tuned(tmp_path / name, documents, "llama", *changes).export(None, tmp_path / name / "out")
    folders = [out, *tmp_path.glob("*/out")]
    assert_loads_without_dipaco(folders, texts[0], tmp_path, PYTHONPATH=os.environ["TRANSFORMERS_4"])


@pytest.mark.long
@pytest.mark.skipif("LM_EVAL" not in os.environ, reason="`make test-long` installs it, and names its folder")
def test_lm_evaluation_harness_runs_on_it(out, model, tokenizer, tmp_path):
    environment = os.environ | {"HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "PYTHONPATH": os.environ["LM_EVAL"]}
    words = f"run --model hf --model_args pretrained={out},trust_remote_code=True --device cpu --batch_size 4"
    words += f" --include_path examples/lm-eval --tasks next_words --log_samples --output_path {tmp_path}/results"
    subprocess.run([sys.executable, "-m", "lm_eval", *words.split()], env=environment, cwd=REPOSITORY, check=True)
    (file,) = tmp_path.glob("results/*/samples*")
    samples = list(map(json.loads, file.read_text().splitlines()))
    assert samples
    for sample in samples:
        opening, ending = sample["arguments"]["gen_args_0"].values()
        losses = losses_of(model, tokenizer(opening + ending).input_ids)[len(tokenizer(opening).input_ids) - 1 :]
        assert float(sample["filtered_resps"][0][0]) == pytest.approx(-losses.sum(), rel=1e-4)
