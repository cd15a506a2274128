"""Describes the frozen base model of a run that trains LoRA adapters, and pins its files.

It travels in a stranger's manifest, and `transformers` reads the settings. Some settings make that library fetch and
run code, or open a file. So they are refused by name, and no text in them can be a path or a name on the hub.
"""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from dipaco.run.architecture import MAX_POSITIONS
from dipaco.run.schema import Count, Positive, Schema
from dipaco.run.store import Blob

MAX_BASE_PARAMETERS = 80_000_000_000
MAX_BASE_FILES = 256
MAX_SETTINGS_CHARACTERS = 50_000
MAX_SETTINGS_DEPTH = 6
MAX_LAYERS = 1024  # of any kind, as each is built before the model's size can be checked
Bits = Literal[16, 8, 4]
"""How many bits a machine holds the base's large matrices in."""

_WORD = re.compile(r"[\w+-]{0,64}", re.ASCII)
_NOT_THE_ARCHITECTURE = re.compile(
    r"^_|^output_(attentions|hidden_states|router_logits)$|^(architectures|return_dict|id2label|label2id)$"
    r"|^(torch_)?dtype$|^transformers_|^(use_)?cache|auto_map|custom|implementation|quantiz|kernel(s|_config)$"
    r"|fusion|_plan$|pipeline|task_specific|tokenizer|path|peft|adapter_(config|kwargs)|timm|backbone"
)
_A_COUNT_OF_LAYERS = re.compile(r"(^|_)(n|num)_.*(layers?|blocks|experts|labels)$|^depth$")


def architecture_settings(settings: Any, depth: int = 0) -> Any:
    """Return a model's settings without those that a run can't carry. None of them changes what the model computes."""
    if depth > MAX_SETTINGS_DEPTH:
        raise ValueError(f"a base's settings may be nested {MAX_SETTINGS_DEPTH} deep")
    if isinstance(settings, list):
        return [architecture_settings(each, depth + 1) for each in settings if _is_plain(each)]
    if not isinstance(settings, dict):
        return settings
    for key, value in settings.items():
        if _A_COUNT_OF_LAYERS.search(key) and isinstance(value, int) and value > MAX_LAYERS:
            raise ValueError(f"a base may have {MAX_LAYERS:,} layers or experts")
    return {
        key: architecture_settings(value, depth + 1)
        for key, value in settings.items()
        if _is_plain(key) and _is_plain(value) and not _NOT_THE_ARCHITECTURE.search(key)
    }


def _is_plain(value: object) -> bool:
    return not isinstance(value, str) or bool(_WORD.fullmatch(value))


class Base(Schema):
    """A base's architecture, with the sizes that a machine needs to know before it builds anything."""

    family: str = Field(pattern=r"^[a-z][a-z0-9_-]{0,39}$")  # the `model_type` of transformers
    settings: str = Field(max_length=MAX_SETTINGS_CHARACTERS)  # its config, as JSON
    positions: int = Field(ge=1, le=MAX_POSITIONS)  # the most tokens that it can attend to
    parameters: int = Field(ge=1, le=MAX_BASE_PARAMETERS)
    packed: Count  # of those, the ones in the blocks' large matrices, which may be quantised
    adapted: Positive  # inputs plus outputs of all the layers that get an adapter
    regular: bool  # every large matrix is a plain linear layer's. A mixture of experts, for one, has others
    in_float16: bool = Field(default=False, exclude_if=lambda published: not published)  # as it was published

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            settings = json.loads(self.settings)
        except (ValueError, RecursionError):
            settings = None
        if not isinstance(settings, dict) or settings != architecture_settings(settings):
            raise ValueError("the base has settings that a run can't carry")
        if self.packed > self.parameters:
            raise ValueError("the base's sizes don't agree")
        return self


_PART = r"[A-Za-z0-9_][A-Za-z0-9_.+-]{0,95}"  # of a path; never ".."
FileName = Annotated[str, Field(pattern=rf"^({_PART}/){{0,2}}{_PART}\.safetensors$")]


class HubFiles(Schema):
    """Where the base's files are on the Hugging Face hub."""

    repository: str = Field(pattern=rf"^({_PART}/)?{_PART}$")
    commit: str = Field(pattern=r"^[0-9a-f]{40}$")
    names: tuple[FileName, ...] = Field(max_length=MAX_BASE_FILES)  # for each of the weights
    gated: bool  # or private, or not known to be public. Then nobody passes them on


class BaseFiles(Schema):
    """The base's safetensors files, by their hashes. They are the source's own, byte for byte."""

    weights: tuple[Blob, ...] = Field(min_length=1, max_length=MAX_BASE_FILES)
    hub: HubFiles | None = Field(default=None, exclude_if=lambda hub: hub is None)  # unless they came from a folder

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.hub and len(self.hub.names) != len(self.weights):
            raise ValueError("each of the base's files must have one name on the hub")
        return self

    def name_of(self, blob: Blob) -> str:
        assert self.hub
        return self.hub.names[self.weights.index(blob)]

    @property
    def gated(self) -> bool:
        return bool(self.hub and self.hub.gated)

    @property
    def size(self) -> int:
        return sum(each.size for each in self.weights)
