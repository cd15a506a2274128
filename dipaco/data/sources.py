"""Opens what `--data` names, as parts that each give rows of text. docs/reference/sources.md has the rules."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from dipaco.data.readers.fields import NoField
from dipaco.data.readers.hub_names import hub_name
from dipaco.data.readers.local import LocalFile, open_local
from dipaco.data.readers.reading import Context, LeftOut, Part, shown
from dipaco.data.readers.running_text import cut_into_documents
from dipaco.run.config import DataConfig

if TYPE_CHECKING:
    from dipaco.data.readers.hub import HubFile

__all__ = ["LeftOut", "NoField", "Part", "Sources", "cut_into_documents"]

END_OF_TEXT = "<|endoftext|>"


class Sources:
    """The files that some `--data` names stand for, listed but not yet read."""

    def __init__(
        self,
        names: Sequence[str],
        config: DataConfig,
        end_markers: Sequence[str] = (END_OF_TEXT,),
        or_text: bool = False,
        by: str | None = None,
    ) -> None:
        """With `or_text`, the field `text` will do in a file that lacks `data.text_field`.

        With `by`, each document is labelled with its record's value of that field.
        """
        self.context = context = Context(config, list(end_markers), or_text, by)
        self.end_markers = context.end_markers
        self.notes = context.notes  # grows as parts are read
        self.pinned: list[str] = []  # names that give the same parts later, from any working directory
        parts: dict[object, Part] = {}
        for name in names:
            pinned, found = _open(name, context)
            self.pinned.append(pinned)
            for part in found:
                if parts.setdefault(part.identity, part) is not part:
                    context.note("were given twice", f"{shown(part.name)} was given twice, and is read once.")
        self.parts = list(parts.values())

    def also_end_at(self, marker: str) -> None:
        """Add the tokenizer's own end marker to those that end a document. Call it before any part is read."""
        if marker.strip() and marker not in self.end_markers:
            self.end_markers.append(marker)


def _open(name: str, context: Context) -> "tuple[str, Sequence[LocalFile | HubFile]]":
    if (on_hub := hub_name(name)) is None:
        return open_local(name, context)
    from dipaco.data.readers.hub import open_hub  # `datasets` takes seconds to import

    return open_hub(on_hub, context)
