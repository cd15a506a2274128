"""Parses the name of a dataset on the Hugging Face hub: hf://OWNER/NAME[@REVISION][:CONFIG[:SPLIT]]."""

import os
import re
from dataclasses import dataclass

from dipaco.data.readers.reading import shown
from dipaco.run.errors import DipacoError

SCHEME = "hf://"
SYNTAX = "hf://OWNER/NAME[@REVISION][:CONFIG[:SPLIT]]"
C4 = "allenai/c4"
_NAME = re.compile(
    r"hf://(datasets/)?(?P<repository>[\w.-]+/[\w.-]+)(@(?P<revision>[\w./-]+))?(:(?P<config>[^:]*)(:(?P<split>[\w.-]+))?)?"
)


@dataclass(frozen=True)
class HubName:
    repository: str
    revision: str | None
    config: str | None
    split: str | None

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{SCHEME}{self.repository}{revision}:{self.config or ''}:{self.split or ''}".rstrip(":")


def hub_name(name: str) -> HubName | None:
    """Parse a dataset's name, or return None for a local path.

    A bare OWNER/NAME counts as a path, so that a mistyped path never fetches a stranger's dataset.
    """
    if re.fullmatch(r"c4([@:].+)?", name) and not os.path.lexists(name):
        name = SCHEME + C4 + name.removeprefix("c4")
    if not name.startswith(SCHEME):
        return None
    if not (found := _NAME.fullmatch(name.rstrip("/"))):
        raise DipacoError(f"{shown(name)} is not the name of a dataset on the hub. Write {SYNTAX}.")
    config = found["config"] or ("en" if found["repository"] == C4 else None)
    return HubName(found["repository"], found["revision"], config, found["split"])
