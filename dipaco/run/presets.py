"""Reads settings as an organiser gives them: a preset or a TOML file, then KEY=VALUE overrides."""

import difflib
import json
import math
import re
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from dipaco.run.config import Config, flattened
from dipaco.run.errors import DipacoError, plain
from dipaco.run.files import UTF8, encoding_of
from dipaco.run.pretrained import settings_from
from dipaco.run.schema import Schema

PRESETS = ("tiny", "demo", "consumer", "paper", "finetune")
TRAINED_TOKENIZERS = ("bpe", "unigram")
MAX_FILE_BYTES = 100_000
AUTO = "auto"
_FOR_EACH_PATH = ("training.tokens_per_path", "training.warmup_steps")
_FOR_BUCKETS = ("data.least_bucket", "data.greatest_bucket", "curriculum.")
# tomllib's time and memory grow with the square of a key's parts.
_DEEP_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")


def load_config(source: str, overrides: Sequence[str] = (), fetch_weights: bool = True) -> Config:
    """Return the validated settings of a preset or a TOML file, with KEY=VALUE overrides applied.

    Without `fetch_weights`, it skips the few checks of a pretrained model that would download them.
    """
    known = dict(setting_types())
    preset, given = (source, {}) if source in PRESETS else _preset_and_settings(Path(source), known)
    given.update(_override(text, known) for text in overrides)
    given = {key: _as_meant(value, known[key]) for key, value in given.items()}
    defaults, given = _for_the_shape(_preset(preset), given)
    config = _validated({}, _defaults(defaults, given, known, fetch_weights) | given, known)
    if "model.vocabulary" in given and config.data.tokenizer not in (*TRAINED_TOKENIZERS, config.model.init_from):
        raise DipacoError(
            f"model.vocabulary can't be set with the tokenizer {plain(config.data.tokenizer)!r}, which brings its own "
            f"size. Leave it out, or train a tokenizer: set data.tokenizer to {' or '.join(TRAINED_TOKENIZERS)}."
        )
    if problem := _problem_with_encoding(config.data.encoding):
        raise DipacoError(problem)
    return config


def overridden(config: Config, overrides: Sequence[str]) -> Config:
    """Return a config with KEY=VALUE overrides applied."""
    known = dict(setting_types())
    given = dict(_override(text, known) for text in overrides)
    # An override can't take a setting out, so those that it leaves without a use go with it.
    if given.get("router.kind") == "random":
        given.setdefault("router.features", AUTO)
    if given.get("router.features", "encoder") != "encoder":
        given.setdefault("router.encoder", None)
    return _validated(config.model_dump(mode="json"), given, known)


def setting_names(overrides: Sequence[str]) -> list[str]:
    return [text.partition("=")[0].strip() for text in overrides]


def _validated(nested: dict[str, Any], settings: dict[str, Any], known: dict[str, object]) -> Config:
    for key, value in settings.items():
        section, _, name = key.rpartition(".")
        (nested.setdefault(section, {}) if section else nested)[name] = _as_meant(value, known.get(key))
    try:
        return Config.model_validate_json(json.dumps(nested, default=str))
    except ValidationError as error:
        raise DipacoError(_impossible(error)) from None


def setting_types(schema: type[Schema] = Config, prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield the dotted name and the type of every setting that a user can give."""
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Schema):
            yield from setting_types(field.annotation, f"{name}.")
        elif prefix + name not in ("model.architecture", "model.base", "growth.tree"):
            yield prefix + name, field.annotation


def _for_the_shape(preset: dict[str, Any], given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Spell out `model.experts = "auto"`. Between that and a fixed shape, the preset's whole length stays."""
    before, after = (each.get("model.experts", preset["model.experts"]) for each in (preset, given))
    if (before == AUTO) != (after == AUTO) and not _problem_with("model.experts", after, dict(setting_types())):
        old, new = (1 if each == AUTO else int(math.prod(each)) for each in (before, after))
        preset = preset | {key: preset[key] * old // new for key in _FOR_EACH_PATH}
    if after != AUTO:
        return preset, given
    return preset, given | {"model.experts": [1], "growth.tree": {}}


def _defaults(
    preset: dict[str, Any], given: dict[str, Any], known: dict[str, object], fetch_weights: bool
) -> dict[str, Any]:
    """Return the preset's settings, less those that conflict with the given ones, plus a pretrained model's."""
    experts = given.get("model.experts")
    one_path = isinstance(experts, list) and all(count == 1 for count in experts)
    if one_path and not any(key.startswith("growth.") for key in given):  # there is nothing to grow into
        preset = {key: value for key, value in preset.items() if not key.startswith("growth.")}
    if given.get("data.packing") in ("chunks", "conversations"):
        preset = {key: value for key, value in preset.items() if not key.startswith(_FOR_BUCKETS)}
    elif any(key.startswith(_FOR_BUCKETS) for key in given):
        preset = {"data.packing": "buckets"} | preset
    if given.get("data.allow_local") is True:
        preset = preset | {"outer.weigh_shards": False}
    if "training.tokens_per_path" in given:
        preset = {key: value for key, value in preset.items() if key != "data.max_epochs"}
    preset = preset | {
        "training.auto": [each for each in preset.get("training.auto", []) if f"training.{each}" not in given]
    }
    if "model.adapter_rank" in preset and "model.init_from" not in given:
        raise DipacoError("This preset fine-tunes a pretrained model. Name one with --set model.init_from=NAME.")
    preset = _with_rates_for(preset, given)
    if "model.init_from" not in given:
        return preset
    for key, value in given.items():  # before any download
        if key != "growth.tree" and (problem := _problem_with(key, value, known)):
            raise DipacoError(problem)
    return preset | settings_from(given["model.init_from"], preset, given, fetch_weights)


def _with_rates_for(preset: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Carry the preset's rates over to the given model.

    An update's effect on a layer's output grows with the root of the width, and the embedding's doesn't. A table that
    is pretrained, or is also the head, takes the common rate.
    """
    rate, factor = "training.learning_rate", "training.embedding_rate_factor"
    width = given.get("model.width")
    if type(width) is int and width > 0 and "model.init_from" not in given:
        root = math.sqrt(width / preset["model.width"])
        scaled = {rate: preset[rate] / root} | ({factor: preset[factor] * root} if factor in preset else {})
        preset = preset | {key: float(f"{value:.3g}") for key, value in scaled.items()}
    if "model.init_from" in given or given.get("model.tie_embeddings") is True:
        preset = {key: value for key, value in preset.items() if key != factor}
    return preset


def _preset(name: str) -> dict[str, Any]:
    package = Path(__file__).parent.parent
    installed = package / "configs"
    path = (installed if installed.is_dir() else package.parent / "configs") / f"{name}.toml"
    return _parse(_text_of(path), path)


def _preset_and_settings(path: Path, known: dict[str, object]) -> tuple[str, dict[str, Any]]:
    if not path.is_file():
        raise DipacoError(f"'{_shown(path)}' is neither a file nor a preset. The presets are {', '.join(PRESETS)}.")
    text = _text_of(path)
    settings = _parse(text, path)
    if not settings:
        raise DipacoError(f"{_shown(path)} has no settings. Add some, or name a preset: {', '.join(PRESETS)}.")
    preset = settings.pop("preset", "demo")
    if preset not in PRESETS:
        where = _where(path, text, "preset")
        raise DipacoError(f"{where} names the preset {plain(repr(preset))}. The presets are {', '.join(PRESETS)}.")
    for key, value in settings.items():
        if problem := _problem_with(key, value, known):
            raise DipacoError(f"{_where(path, text, key)}: {problem}")
    return preset, settings


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise DipacoError(f"{_shown(path)} can't be read: {error.strerror}. Check its permissions.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise DipacoError(
            f"{_shown(path)} is over {MAX_FILE_BYTES:,} bytes, too large for settings. Is it the right file?"
        )
    encoding = encoding_of(raw) or UTF8
    lines = re.split(r"\r\n|\r|\n", raw.decode(encoding, errors="replace"))
    for number, line in enumerate(lines, 1):
        if "\ufffd" in line.partition("#")[0]:  # a comment may be in any code page
            raise DipacoError(f"{_shown(path)}, line {number} is not UTF-8 text. Save the file as UTF-8.")
    return "\n".join(lines)


def _parse(text: str, path: Path) -> dict[str, Any]:
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise DipacoError(f"{_shown(path)}, line {line} has a key of over 32 parts. Write it as in data.text_field.")
    try:
        return dict(flattened(tomllib.loads(text)))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else plain(str(error))
        last_line = text.rstrip().count("\n") + 1
        cause = cause.replace("at end of document", f"at line {last_line}, the last")
        raise DipacoError(
            f"{_shown(path)} is not valid TOML: {cause}. docs/reference/settings.md has an example."
        ) from None


def _where(path: Path, text: str, key: str) -> str:
    """Name the file and the line of a key. tomllib keeps no positions, so this searches the text."""
    section = ""
    for number, line in enumerate(text.split("\n"), 1):
        start = re.sub(r"""[\s"']""", "", line.partition("#")[0]).partition("=")[0]
        if start.startswith("["):
            section = start.strip("[]") + "."
        elif f"{key}.".startswith(f"{section}{start}.") and start:
            return f"{_shown(path)}, line {number}"
    return _shown(path)


def _shown(path: Path) -> str:
    return plain(str(path), 1000)


def _override(text: str, known: dict[str, object]) -> tuple[str, Any]:
    """Parse one KEY=VALUE. The value is TOML, or else a bare string."""
    key, equals, written = map(str.strip, text.partition("="))
    if not equals:
        raise DipacoError(f"--set {text!r} has no value. Write KEY=VALUE, as in training.inner_steps=50.")
    if key not in known:
        raise DipacoError(_unknown(key, list(known)))
    if re.search("[\ud800-\udfff]", written):
        raise DipacoError(f"The value of {key} is not UTF-8 text. Type it again, or set it in a file.")
    if _DEEP_KEY.search(written):
        return key, written
    try:
        value = tomllib.loads(f"value = {written}")["value"]
    except (ValueError, RecursionError):
        return key, written  # a bare word
    return key, written if _takes(str, known[key]) and not written.startswith(("'", '"')) else value


def _takes(kind: type, annotation: object) -> bool:
    """Return whether a setting is of that type, even if it is optional, has limits, or is a list of them."""
    return annotation is kind or any(_takes(kind, inner) for inner in get_args(annotation))


def _as_meant(value: object, annotation: object) -> object:
    """Convert a whole float to an int, or an int to a string, where the setting takes that."""
    if isinstance(value, list):
        return [each if isinstance(each, list) else _as_meant(each, annotation) for each in value]
    if type(value) is float and value.is_integer() and _takes(int, annotation):
        return int(value)  # 3e9 is how people write a count of tokens
    return str(value) if type(value) is int and _takes(str, annotation) else value


def _problem_with_encoding(name: object) -> str | None:
    try:
        if isinstance(name, str):
            b"text".decode(name, errors="replace")  # refuses codecs such as base64, too
    except (LookupError, ValueError):
        return f"data.encoding can't be {plain(repr(name))}: no text encoding has that name. Try cp1251, gbk or utf-8."
    return None


def _problem_with(key: str, value: object, known: dict[str, object]) -> str | None:
    """Return what is wrong with one setting, whatever the others are."""
    if key not in known:
        return _unknown(key, list(known))
    if (key, value) == ("model.experts", AUTO):
        return None
    section, _, name = key.rpartition(".")
    alone = {name: _as_meant(value, known[key])}
    if key == "data.encoding" and (problem := _problem_with_encoding(alone[name])):
        return problem
    try:
        Config.model_validate_json(json.dumps({section: alone} if section else alone, default=str))
    except ValidationError as error:
        return next((_refusal(each) for each in error.errors() if _key_of(each) == key), None)
    return None


def _unknown(key: str, known: list[str]) -> str:
    """Return the message for an unknown setting, with the closest known name."""
    close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(
        key.lower(), known, 1, 0.75
    )
    hint = f"Did you mean {' or '.join(close)}?" if close else "docs/reference/settings.md lists them all."
    return f"There is no setting {plain(key)!r}. {hint}"


def _impossible(error: ValidationError) -> str:
    first = error.errors()[0]
    return f"Impossible settings: {first['ctx']['error']}." if first["type"] == "value_error" else _refusal(first)


def _key_of(error: ErrorDetails) -> str:
    return ".".join(part for part in error["loc"] if isinstance(part, str))


def _refusal(error: ErrorDetails) -> str:
    cause = error["msg"].replace("Input", "it", 1)
    cause += ', or "auto"' * (error["loc"] == ("model", "experts") and isinstance(error["input"], str))
    return f"{_key_of(error) or 'A setting'} can't be {plain(repr(error['input']))}: {cause}."
