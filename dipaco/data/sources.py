"""What `--data` names, as parts that each give rows of text. docs/sources.md has the rules."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dipaco.data.readers.hub_names import hub_name
from dipaco.data.readers.local import LocalFile, open_local
from dipaco.data.readers.reading import LeftOut, Notes, Part, shown
from dipaco.data.readers.running_text import cut_into_documents
from dipaco.run.config import DataConfig

if TYPE_CHECKING:
    from dipaco.data.readers.hub import HubFile

__all__ = ["LeftOut", "Part", "Sources", "cut_into_documents"]


class Sources:
    """Lists the parts without reading them."""

    def __init__(self, names: Sequence[str], config: DataConfig) -> None:
        notes = Notes()
        self.notes = notes.sentences  # grows as parts are read
        self.pinned: list[str] = []  # names that give the same parts later, from any working directory
        parts: dict[object, Part] = {}
        for name in names:
            pinned, found = _open(name, config, notes)
            self.pinned.append(pinned)
            for part in found:
                if parts.setdefault(part.identity, part) is not part:
                    notes.add("were given twice", f"{shown(part.name)} was given twice, and is read once.")
        self.parts = list(parts.values())


def _open(name: str, config: DataConfig, notes: Notes) -> "tuple[str, Sequence[LocalFile | HubFile]]":
    if (on_hub := hub_name(name)) is None:
        return open_local(name, config, notes)
    from dipaco.data.readers.hub import open_hub  # `datasets` takes seconds to import

    return open_hub(on_hub, config, notes)
