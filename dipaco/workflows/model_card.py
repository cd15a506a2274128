"""An exported path's README.md. Strangers chose the names in it, so none of them can be markup."""

import json
import re
from collections.abc import Mapping

from dipaco.averaging.log import Log
from dipaco.run.folder import RunFolder
from dipaco.run.keys import short
from dipaco.run.model_config import FROM_A_FOLDER, ROUTING_TOKENS, ModelConfig
from dipaco.storage.progress import credit_table

_HUB_NAME = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


def model_card(folder: RunFolder, path: int, logs: Mapping[str, Log], diverged: bool = False) -> str:
    model, paths = folder.config.model, folder.topology.paths
    entry, base = paths[path], hub_name(model)
    tokens = min(logs[module].tokens_by_path[path] for module in entry.modules)
    front = ["library_name: transformers", "pipeline_tag: text-generation", "tags: [dipaco]"]
    front += [f"base_model: {json.dumps(base[1])}"] if base else []
    routing = (
        f"The run has {len(paths):,} paths. A router sent each document to one of them by its first {ROUTING_TOKENS} "
        "tokens, so this path is best at its own share of the text. The router and the other paths are not here."
        if len(paths) > 1
        else "It is the run's only path."
    )
    parameters = model.base.parameters if model.base else model.path_parameters
    sections = [
        "\n".join(["---", *front, "---"]),
        f"# Path {entry.name} of DiPaCo run {folder.id[:12]}",
        f"A {model.family} language model of {parameters:,} parameters: one path of a "
        f"[DiPaCo](https://arxiv.org/abs/2403.10616) model, trained with dipaco-peer. {routing}",
        "Load this folder with `AutoModelForCausalLM` and `AutoTokenizer`.",
        "## Training",
        *["**Training diverged or overfitted.** An earlier milestone had a clearly lower held-out loss."] * diverged,
        *["**These weights can reveal the volunteers' own text.**"] * folder.config.data.allow_local,
        f"{_origin(model)} It has been trained on {tokens:,} tokens of the {folder.config.training.tokens_per_path:,} "
        f"planned for each path, in sequences of up to {model.context:,}. The run's id is `{folder.id}`.",
        _table(
            ("Module", "Paths that share it", "Rounds"),
            [(each, len(folder.topology.paths_through(each)), logs[each].round) for each in entry.modules],
        ),
        "## Contributors",
        *_contributors(folder, logs),
    ]
    return "\n\n".join(sections) + "\n"


def escaped(text: str) -> str:
    """Replace all punctuation with character references, which are plain text in both Markdown and HTML."""
    return "".join(each if each.isalnum() or each == " " else f"&#{ord(each)};" for each in text)


def hub_name(model: ModelConfig) -> re.Match[str] | None:
    return None if model.init_from == FROM_A_FOLDER else _HUB_NAME.fullmatch(model.init_from or "")


def _origin(model: ModelConfig) -> str:
    if not model.init_from:
        return "The run started from random weights."
    base = hub_name(model)
    source = f"`{base[0]}`" if base else "a pretrained model that its organiser supplied"
    if model.adapter_rank:
        return (
            f"The run trained LoRA adapters of rank {model.adapter_rank} on {source}, whose licence applies to this "
            "model too. They are merged into its weights here."
        )
    frozen = f" It left {model.frozen_parameters:,} of the parameters frozen." if model.frozen_parameters else ""
    return f"The run started from {source}, whose licence applies to this model too.{frozen}"


def _contributors(folder: RunFolder, logs: Mapping[str, Log]) -> list[str]:
    credits = [each for each in credit_table(folder.topology, logs) if each.tokens]
    if not credits:
        return ["Nobody's training has been merged yet: this is the run's seed model."]
    return [
        "Everyone whose training was merged into the run, on any path. They chose their own names.",
        _table(
            ("Name", "Key", "Tokens"),
            [(escaped(each.name) or "(no name)", short(each.owner), f"{each.tokens:,}") for each in credits],
        ),
    ]


def _table(header: tuple[str, str, str], rows: list[tuple[object, object, object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ("---", "--:", "--:"), *rows])
