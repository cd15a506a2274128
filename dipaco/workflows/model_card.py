"""An export's README.md. Strangers chose the names in it, so none of them can be markup."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from dipaco.averaging.log import Log
from dipaco.export.gguf import file_name
from dipaco.export.hub import TAG, tag_of
from dipaco.run.base_model import Bits
from dipaco.run.folder import RunFolder
from dipaco.run.keys import short
from dipaco.run.model_config import FROM_A_FOLDER, ModelConfig
from dipaco.storage.progress import credit_table

Format = Literal["transformers", "peft", "gguf"]
_HUB_NAME = re.compile(r"((?:\w[\w.-]*/)?\w[\w.-]*)(?:@([\w./-]+))?", re.ASCII)


@dataclass(frozen=True)
class Figures:
    """Perplexities on the validation split."""

    perplexity: float  # of what is exported
    routed: float  # as `eval` gives it
    tokens: int
    start: float | None = None  # of the model that the run started with


@dataclass(frozen=True)
class Contents:
    """What an export holds."""

    path: int | None  # None is all of them
    merged: bool = False
    format: Format = "transformers"
    bits: Bits = 16  # of a GGUF file
    figures: Figures | None = None
    licence: Mapping[str, str] = field(default_factory=dict)  # fields of the card

    @property
    def is_routed(self) -> bool:
        return self.path is None and not self.merged

    @property
    def usage(self) -> str:
        if self.format == "peft":
            return "Load it onto its base with `PeftModel.from_pretrained`, and its tokenizer with `AutoTokenizer`."
        if self.format == "gguf":
            return f"Where its files are, run `llama-server -m {file_name(self.bits)}` or `ollama create NAME`."
        trust = " Give both `trust_remote_code=True`." * self.is_routed
        return f"Load it with `AutoModelForCausalLM` and `AutoTokenizer`.{trust}"

    def title(self, folder: RunFolder) -> str:
        whole = "The merged model" if self.merged else "The whole model"
        return whole if self.path is None else f"Path {folder.topology.paths[self.path].name}"


def model_card(folder: RunFolder, contents: Contents, logs: Mapping[str, Log], diverged: bool = False) -> str:
    model, paths, base = folder.config.model, folder.topology.paths, base_on_hub(folder)
    own = dict(enumerate(paths)) if contents.path is None else {contents.path: paths[contents.path]}
    progress = {path: min(logs[each].tokens_by_path[path] for each in entry.modules) for path, entry in own.items()}
    tokens = sum(folder.phase.tokens_at(path, done) for path, done in progress.items())
    planned = sum(folder.phase.tokens_at(path, folder.config.training.tokens_per_path) for path in own)
    modules = dict.fromkeys(module for entry in own.values() for module in entry.modules)
    front = [f"library_name: {contents.format}", "pipeline_tag: text-generation", f"tags: [{TAG}, {tag_of(folder.id)}]"]
    front += [f"base_model: {json.dumps(base)}"] if base else []
    front += [f"{key}: {json.dumps(each)}" for key, each in contents.licence.items()]
    licence = contents.licence.get("license_name") or contents.licence.get("license", "")
    sections = [
        "\n".join(["---", *front, "---"]),
        f"# {contents.title(folder)} of DiPaCo run {folder.id[:12]}",
        _summary(folder, contents),
        contents.usage,
        *[f"Its licence is {escaped(licence)}."] * bool(licence),
        *_figures(contents),
        "## Training",
        *["**Training diverged or overfitted.** An earlier milestone had a clearly lower held-out loss."] * diverged,
        *["**These weights can reveal the volunteers' own text.**"] * folder.config.data.allow_local,
        f"{_origin(model, contents)} It has been trained on {tokens:,} tokens, in sequences of up to "
        f"{model.context:,}. The plan was {planned:,}. "
        f"The run's id is `{folder.id}`.",
        _table(
            ("Module", "Paths that share it", "Rounds"),
            [(each, len(folder.topology.paths_through(each)), logs[each].round) for each in sorted(modules)],
        ),
        "## Contributors",
        *_contributors(folder, logs),
    ]
    return "\n\n".join(sections) + "\n"


def _summary(folder: RunFolder, contents: Contents) -> str:
    model, count = folder.config.model, len(folder.topology.paths)
    parameters = model.base.parameters if model.base else model.path_parameters
    path = f"{model.family} language model of {parameters:,} parameters"
    whole = "a [DiPaCo](https://arxiv.org/abs/2403.10616) model, trained with dipaco-peer"
    if contents.is_routed:
        return (
            f"This is {whole}. It has {count:,} paths, each a {path}. A router chooses each token's path from the "
            "tokens before it, and only that path runs. The code is in `modeling_dipaco.py`."
        )
    if contents.merged:
        return f"A {path}: the average of the {count:,} paths of {whole}. It has no router."
    routing = (
        f"The run has {count:,} paths. A router sent each document to one of them, so this path is best at its own "
        "share of the text. The router and the other paths are not here."
    )
    return f"A {path}: one path of {whole}. {routing if count > 1 else 'The run has no other.'}"


def _figures(contents: Contents) -> list[str]:
    if not (figures := contents.figures):
        return []
    rows = [
        (f"This model{' before it was quantised' * (contents.bits < 16)}", figures.perplexity),
        ("The routed model, with a path for each window", figures.routed),
    ]
    rows += [("The starting model", figures.start)] if figures.start else []
    return [
        "## Results",
        f"On {figures.tokens:,} tokens that were held out of the run's text. Lower is better.",
        _table(("Model", "Perplexity"), [(name, f"{each:,.2f}") for name, each in rows]),
    ]


def escaped(text: str) -> str:
    """Replace all punctuation with character references, which are plain text in both Markdown and HTML."""
    return "".join(each if each.isalnum() or each == " " else f"&#{ord(each)};" for each in text)


def base_on_hub(folder: RunFolder) -> str | None:
    """Return the repository of the model that a run started from, if it has one."""
    found = hub_name(folder.config.model)
    return found[1] if found else None


def hub_name(model: ModelConfig) -> re.Match[str] | None:
    return None if model.init_from == FROM_A_FOLDER else _HUB_NAME.fullmatch(model.init_from or "")


def _origin(model: ModelConfig, contents: Contents) -> str:
    if not model.init_from:
        return "The run started from random weights."
    base = hub_name(model)
    source = f"`{base[0]}`" if base else "a pretrained model that its organiser supplied"
    if model.adapter_rank:
        are_merged = not contents.is_routed and contents.format != "peft"
        return (
            f"The run trained LoRA adapters of rank {model.adapter_rank} on {source}, whose licence applies to this "
            f"model too.{' They are merged into its weights here.' * are_merged}"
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


def _table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    rule = ["---", *["--:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, rule, *rows])
