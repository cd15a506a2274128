import math
import re

import pytest

from dipaco.model.path import parameter_shapes
from dipaco.run.errors import DipacoError
from dipaco.run.presets import PRESETS, load_config, setting_types
from dipaco.run.topology import build_topology
from tests.support import REPOSITORY


def topology_of(*changes):
    config = load_config("tiny", changes)
    return build_topology(config, parameter_shapes(config.model))


@pytest.mark.parametrize(
    ("preset", "least", "most"),
    [("tiny", 1e4, 1e5), ("demo", 1e6, 2e6), ("consumer", 148e6, 152e6), ("paper", 148e6, 152e6)],
)
def test_a_preset_has_its_stated_size(preset, least, most):
    model = load_config(preset).model
    assert least < model.path_parameters == sum(map(math.prod, parameter_shapes(model).values())) < most


def test_every_preset_file_is_offered():
    assert sorted(PRESETS) == sorted(file.stem for file in (REPOSITORY / "configs").iterdir())


def test_the_manual_lists_exactly_the_settings_that_exist():
    listed = re.findall(r"^\| `([a-z_.]+)` \|", (REPOSITORY / "docs/reference/settings.md").read_text(), re.MULTILINE)
    assert sorted(set(listed) - set(PRESETS)) == sorted(name for name, _ in setting_types())


@pytest.fixture
def load(tmp_path):
    def save_and_load(content, *overrides):
        (tmp_path / "run.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(str(tmp_path / "run.toml"), overrides)

    return save_and_load


def test_a_file_lies_over_its_preset_and_overrides_over_both(load):
    file = 'preset = "tiny"\n[model]\nwidth = 64\nblocks = 3\n'
    config = load(file, "model.blocks=5", "training.optimizer=adamw", "training.tokens_per_path=3e9")
    assert (config.model.context, config.model.width, config.model.blocks) == (64, 64, 5)
    assert (config.training.optimizer, config.training.tokens_per_path) == ("adamw", 3_000_000_000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_reads_alike_however_it_was_saved(load, encoding):
    for end in ("\n", "\r\n", "\r"):
        file = end.join(["# Réglages", "", "[data]", 'text_field = "légende"'])
        assert load(file.encode(encoding)) == load_config("demo", ["data.text_field=légende"])


def test_a_comment_may_be_in_any_code_page(load):
    assert load("# Настройки\nseed = 7 # зерно".encode("cp1251")).seed == 7


def test_a_count_may_be_written_with_an_exponent_even_if_it_is_optional(load):
    data = load("data.max_tokens = 3e9", "data.max_documents=1.5e6").data
    assert (data.max_tokens, data.max_documents) == (3_000_000_000, 1_500_000)


@pytest.mark.parametrize("name", ["2024", "1e3", "1.50", "true", "2024-01-02", "my text"])
def test_a_name_stays_as_it_was_typed_even_if_it_looks_like_a_number(name):
    for written in (name, f'"{name}"'):
        assert load_config("tiny", [f"data.text_field={written}"]).data.text_field == name


def test_a_name_in_a_file_may_be_a_whole_number(load):
    assert load("data.text_field = 2024").data.text_field == "2024"


def test_a_vocabulary_is_refused_beside_a_tokenizer_that_brings_its_own(load):
    existing = "data.tokenizer=tokenizer.json"
    assert load_config("tiny", [existing]).data.tokenizer == "tokenizer.json"
    assert load("model.vocabulary = 600", "data.tokenizer=unigram").model.vocabulary == 600
    for file, overrides in {
        "model.vocabulary = 600": [existing],
        "seed = 1": [existing, "model.vocabulary=600"],
    }.items():
        with pytest.raises(DipacoError, match="vocabulary can't be set with the tokenizer 'tokenizer"):
            load(file, *overrides)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("# nothing\n", " has no settings"),
        ("[model]\nwidth = 64\nwidth = 32\n", " is not valid TOML: .*line 3"),
        ("[model]\nwidth = [", " is not valid TOML: .*line 2"),
        ("[model]\n\nwidht = 64", ", line 3: There is no setting 'model.widht'. Did you mean model.width"),
        ("[outer]\nlearning_rate = 1\n[training]\nlearning_rate = 7", ", line 4: training.learning_rate can't be 7"),
        ("[data]\nencoding = 'ansii'", ", line 2: data.encoding can't be 'ansii'"),
        ("\npreset = 'huge'", ", line 2 names the preset 'huge'"),
        ("[data]\ntext_field = 'текст'".encode("cp1251"), ", line 2 is not UTF-8"),
        ("seed = " + "[" * 10_000, " is not valid TOML: .*nest"),
        ("\n" + "a." * 1000 + "a = 1", ", line 2 has a key of over 32 parts"),
        ("[" + "'#' . \"b\"." * 500 + "a]", ", line 1 has a key of over 32 parts"),
        ("#" * 100_001, " is over 100,000 bytes"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_file_is_named_with_its_line_and_cause(load, content, message):
    with pytest.raises(DipacoError, match=f"run.toml{message}"):
        load(content)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("training.iner_steps=5", "no setting 'training.iner_steps'. Did you mean training.inner_steps"),
        ("width=64", "Did you mean model.width"),
        ("model=3", "no setting 'model'"),
        ("model.width", "has no value"),
        ("model.width=wide", "model.width can't be 'wide'"),
        ("model.width=true", "model.width can't be True"),
        ("model.width=30", r"model.width \(30\) must be a multiple"),
        ("model.experts=[]", "model.experts can't be"),
        ("model.experts=[2,0]", "model.experts can't be 0"),
        ("model.experts=[2,2,2]", "3 levels but model.blocks is 2"),
        ("model.experts=[64,64]", "4,096 paths"),
        ("model.context=32", "model.context can't be 32"),
        ("training.learning_rate=nan", "training.learning_rate can't be"),
        ("training.tokens_per_path=5", "at least one step"),
        ("training.optimizer=sgd", "'muon' or 'adamw'"),
        ("data.max_tokens=1.5", "data.max_tokens can't be 1.5"),
        ("data.encoding=klingon", "data.encoding can't be 'klingon'"),
        ("data.encoding=base64", "data.encoding can't be 'base64'"),
        ("outer.momentum=1.0", "outer.momentum can't be"),
    ],
)
def test_a_bad_setting_is_named(change, message):
    with pytest.raises(DipacoError, match=message):
        load_config("tiny", [change])


def test_levels_divide_the_blocks_and_take_the_embedding_and_the_head():
    topology = topology_of("model.experts=[2,1,3]", "model.blocks=7")
    names = [[parameter.name for parameter in slot.parameters] for slot in topology.slots]
    assert [sum("q_proj" in name for name in slot) for slot in names] == [3, 2, 2]
    assert names[0][0] == "model.embed_tokens.weight" and names[2][-2:] == ["model.norm.weight", "lm_head.weight"]
    assert len(topology.paths) == 6
    assert [len(topology.paths_through(module)) for module in topology.modules()] == [3, 3, 6, 2, 2, 2]


@pytest.mark.parametrize(("placement", "sharers"), [("shared", 4), ("private", 1)])
def test_the_embedding_and_head_can_lie_outside_the_levels(placement, sharers):
    topology = topology_of(f"model.embedding={placement}")
    outside = [parameter.name for parameter in topology.slots[2].parameters]
    assert outside == ["model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"]
    assert len(topology.paths_through(topology.paths[0].modules[2])) == sharers
