"""Unlike corpora for `cheats.py`, from JSON Lines whose records have a `text` and a `source`.

In order of their names, the first sources go to the honest volunteers, the next to the cheats, and the last is the
organiser's public sample.
"""

import gzip
import json
import sys
from collections import defaultdict
from pathlib import Path

from benchmarks.alone import CPU
from dipaco.run.events import silent
from dipaco.workflows.load_model import open_dispatcher, open_model, open_tokenizer
from tests.support.own_text import Tokenizing, own_text_of
from tests.support.simulator.disk import Disk, Mount

DOCUMENTS, HELD_OUT, CHARACTERS = 200, 30, 2000  # of each source; of those; of each document


class Corpora:
    def __init__(self, files, honest, cheats):
        by_source = defaultdict(list)
        for file in map(Path, files):
            with (gzip.open if file.suffix == ".gz" else open)(file, "rt", encoding="utf-8") as lines:
                for record in map(json.loads, lines):
                    by_source[record["source"]].append(record["text"][:CHARACTERS])
        if len(by_source) <= honest + cheats:
            sys.exit(f"--data has {len(by_source)} sources, and this needs {honest + cheats + 1}.")
        *self._own, self._public = (by_source[name][:DOCUMENTS] for name in sorted(by_source))
        self._honest = self._own[:honest]

    def write_organisers(self, file, shared):
        """The sample alone or, for a run of the usual kind, with all that the honest volunteers have."""
        texts = self._public + [text for each in self._honest for text in each[HELD_OUT:] if shared]
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        return file

    def hand_out(self, run, machines):
        tokenizer, dispatcher = open_tokenizer(run), open_dispatcher(run, CPU)
        for machine, texts in zip(machines, self._own, strict=False):
            documents, folder = tokenizer.encode(texts[HELD_OUT:]), Mount(Disk()).root / machine.key.id
            paths = dispatcher.route(documents)
            machine.data = Tokenizing(
                own_text_of(folder, run.manifest.config, documents, paths, tokenizer.end_of_document)
            )

    def perplexity_of(self, folder):
        """On text of the honest volunteers' sources that nobody has trained on."""
        texts = [text for each in self._honest for text in each[:HELD_OUT]]
        return open_model(folder, CPU).score(texts, silent, held_out=False).perplexity
