import math
import re
from pathlib import Path

import pytest

from dipaco.model.path import parameter_shapes
from dipaco.run.errors import DipacoError
from dipaco.run.presets import PRESETS, load_config, setting_types
from dipaco.run.topology import build_topology

ROOT = Path(__file__).parent.parent


def topology_of(*changes):
    model = load_config("tiny", changes).model
    return build_topology(model, parameter_shapes(model))


@pytest.mark.parametrize(
    ("preset", "least", "most"),
    [("tiny", 1e4, 1e5), ("demo", 1e6, 2e6), ("consumer", 148e6, 152e6), ("paper", 148e6, 152e6)],
)
def test_a_preset_has_its_stated_size(preset, least, most):
    model = load_config(preset).model
    assert least < model.path_parameters == sum(map(math.prod, parameter_shapes(model).values())) < most


def test_every_preset_file_is_offered():
    assert sorted(PRESETS) == sorted(file.stem for file in (ROOT / "configs").iterdir())


def test_the_manual_lists_exactly_the_settings_that_exist():
    listed = re.findall(r"^\| `([a-z_.]+)` \|", (ROOT / "docs" / "settings.md").read_text(), re.MULTILINE)
    assert sorted(set(listed) - set(PRESETS)) == sorted(name for name, _ in setting_types())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_lies_over_its_preset_and_overrides_over_both(tmp_path, encoding):
    file = tmp_path / "run.toml"
    file.write_text('preset = "tiny"\r\n[model]\r\nwidth = 64\r\nblocks = 3\r\n', encoding)
    config = load_config(str(file), ["model.blocks=5", "training.optimizer=adamw", "training.tokens_per_path=3e9"])
    assert (config.model.context, config.model.width, config.model.blocks) == (64, 64, 5)
    assert (config.training.optimizer, config.training.tokens_per_path) == ("adamw", 3_000_000_000)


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
