"""Opens the `--data` of a command for a run that exists, with the settings that say how to read it."""

import math
from collections.abc import Sequence

from dipaco.data.readers.labels import require_labels
from dipaco.data.sources import Sources
from dipaco.data.survey import Survey, documents_within
from dipaco.data.tokenizer import Tokenizer
from dipaco.run.config import DataConfig
from dipaco.run.events import Progress, silent
from dipaco.run.presets import load_config

READING_SETTINGS = (
    "data.text_field",
    "data.encoding",
    "data.skip_bad_records",
    "data.max_documents",
    "data.max_tokens",
)


class GivenText:
    def __init__(
        self, names: Sequence[str], settings: Sequence[str], the_runs: DataConfig, by: str | None = None
    ) -> None:
        """The `settings` are of `READING_SETTINGS`. Without a `data.text_field`, the run's own or `text` will do."""
        reading = load_config("tiny", settings).data  # these have the same defaults in every preset
        reading = reading.model_copy(update={"packing": the_runs.packing})  # decides if a record has text and a chat
        if field := None if reading.text_field else the_runs.text_field:
            reading = reading.model_copy(update={"text_field": field})
        self.sources = Sources(names, reading, or_text=bool(field), by=by)
        self._reading = reading

    def survey(self, tokenizer: Tokenizer, progress: Progress = silent) -> Survey:
        """Return one pass over the documents, up to the caps."""
        parts, most = self.sources.parts, self._reading.max_documents or math.inf
        self.sources.also_end_at(tokenizer.end_marker)
        if self._reading.max_tokens:
            most = min(most, documents_within(self._reading.max_tokens, Survey(parts, progress, most), tokenizer))
        if self.sources.context.by is not None:  # reading costs little beside scoring, which a refusal would waste
            require_labels(Survey(parts, progress, most), self.sources.context)
        return Survey(parts, progress, most)
