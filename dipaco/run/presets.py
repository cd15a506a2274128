"""Reads settings as an organiser gives them: a preset or a TOML file, then KEY=VALUE overrides."""

import difflib
import json
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.files import encoding_of
from dipaco.run.schema import Schema

PRESETS = ("tiny", "demo", "consumer", "paper")
MAX_FILE_BYTES = 100_000


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    settings = _preset(source) if source in PRESETS else _file_over_its_preset(Path(source))
    settings.update(_override(text) for text in overrides)
    known = dict(setting_types())
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        if key not in known:
            raise DipacoError(_unknown(key, list(known)))
        section, _, name = key.rpartition(".")
        if known[key] is int and isinstance(value, float) and value.is_integer():
            value = int(value)  # 3e9 is how people write a count of tokens
        (nested.setdefault(section, {}) if section else nested)[name] = value
    try:
        return Config.model_validate_json(json.dumps(nested, default=str))
    except ValidationError as error:
        raise DipacoError(_impossible(error)) from None


def setting_types(schema: type[Schema] = Config, prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, field in schema.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Schema):
            yield from setting_types(field.annotation, f"{name}.")
        else:
            yield prefix + name, field.annotation


def _preset(name: str) -> dict[str, Any]:
    package = Path(__file__).parent.parent
    installed = package / "configs"
    return _read((installed if installed.is_dir() else package.parent / "configs") / f"{name}.toml")


def _file_over_its_preset(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise DipacoError(f"'{path}' is neither a file nor a preset. The presets are {', '.join(PRESETS)}.")
    settings = _read(path)
    if not settings:
        raise DipacoError(f"{path} has no settings. Add some, or name a preset: {', '.join(PRESETS)}.")
    base = settings.pop("preset", "demo")
    if base not in PRESETS:
        raise DipacoError(f"{path} names the preset {base!r}. The presets are {', '.join(PRESETS)}.")
    return _preset(base) | settings


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise DipacoError(f"{path} is over {MAX_FILE_BYTES:,} bytes, too large for settings. Is it the right file?")
    raw = path.read_bytes()
    try:
        return dict(_flatten(tomllib.loads(raw.decode(encoding_of(raw) or "utf-8"))))
    except (ValueError, RecursionError) as error:
        raise DipacoError(f"{path} is not valid TOML in UTF-8: {error}. docs/settings.md has an example.") from None


def _flatten(table: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise DipacoError(f"--set {text!r} has no value. Write KEY=VALUE, as in training.inner_steps=50.")
    try:
        return key.strip(), tomllib.loads(f"value = {value}")["value"]
    except (ValueError, RecursionError):
        return key.strip(), value.strip()  # a bare word


def _unknown(key: str, known: list[str]) -> str:
    close = [name for name in known if name.endswith(f".{key}")] or difflib.get_close_matches(key, known, 1, 0.75)
    hint = f"Did you mean {' or '.join(close)}?" if close else "docs/settings.md lists them all."
    return f"There is no setting {key!r}. {hint}"


def _impossible(error: ValidationError) -> str:
    first = error.errors()[0]
    if first["type"] == "value_error":
        return f"Impossible settings: {first['ctx']['error']}."
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    return f"{key} can't be {first['input']!r}: {first['msg'].replace('Input', 'it', 1)}."
