"""A corpus with unlike kinds of text, and a run that is large enough to split on it."""

import json
import string
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

from tests.support.commands import call_main

SHARES = {"code": 0.6, "prose": 0.25, "cipher": 0.15}
DOCUMENT_CHARACTERS = 500
# Settings for `tiny`: 60 trainers' rounds, and half of them give each parameter over ten tokens.
AUTO_SHAPE = (
    "model.experts=auto",
    "model.width=8",
    "model.mlp_width=8",
    "model.vocabulary=300",
    "seed_model.steps=0",
    "training.tokens_per_path=122880",
    "training.batch_size=16",
    "training.inner_steps=2",
    "training.least_rounds=8",
)
_CYRILLIC = str.maketrans(string.ascii_lowercase, "абвгдежзийклмнопрстуфхцчшщ")


def documents_by_kind(characters=300_000, skip=0):
    """Return Python's source, its built-in help, and more of that help in other letters. `skip` gives other text."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"))
    code = _shuffled(line for file in files for line in file.read_text(encoding="utf-8").splitlines(keepends=True))
    prose = _shuffled(" ".join(line.split()) + " " for topic in topics.values() for line in topic.splitlines())
    cipher = "".join(prose[1::2]).lower().translate(_CYRILLIC)
    texts = {"code": "".join(code), "prose": "".join(prose[::2]), "cipher": cipher}
    return {
        kind: [
            texts[kind][start : start + DOCUMENT_CHARACTERS]
            for start in range(int(share * skip), int(share * (skip + characters)), DOCUMENT_CHARACTERS)
        ]
        for kind, share in SHARES.items()
    }


def _shuffled(lines):
    """Mix the lines that have words, or each module, each topic and each table would be a kind of its own."""
    kept = [line for line in lines if 3 * sum(map(str.islower, line)) > len(line)]
    Random(0).shuffle(kept)
    return kept


def write_kinds(file, characters=300_000, skip=0):
    """Write the corpus as JSON lines, with each document's kind in `source`."""
    by_kind = documents_by_kind(characters, skip)
    records = ({"text": text, "source": kind} for kind, texts in by_kind.items() for text in texts)
    file.write_text("".join(json.dumps(each) + "\n" for each in records), encoding="utf-8")
    return file


def make_auto_run(parent, *settings):
    """Run `init` on that corpus, and return the run's folder."""
    folder, data = parent / "auto", write_kinds(parent / "kinds.jsonl")
    overrides = [word for setting in (*AUTO_SHAPE, *settings) for word in ("--set", setting)]
    assert call_main("init", folder, "--config", "tiny", "--data", data, *overrides) == 0
    return folder
