import json
from collections.abc import Sequence

from pydantic import ValidationError

from dipaco.run.config import Config
from dipaco.run.errors import DipacoError
from dipaco.run.presets import _as_meant, _impossible, _override, setting_types


def overridden(config: Config, overrides: Sequence[str]) -> Config:
    known, nested = dict(setting_types()), config.model_dump(mode="json")
    for key, value in (_override(text, known) for text in overrides):
        section, _, name = key.rpartition(".")
        (nested[section] if section else nested)[name] = _as_meant(value, known[key])
    try:
        return Config.model_validate_json(json.dumps(nested, default=str))
    except ValidationError as error:
        raise DipacoError(_impossible(error)) from None
