"""Writes the same documents in every format, and reads files back as `--data` would."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq

from dipaco.data.readers.streams import zstd
from dipaco.data.sources import Sources
from dipaco.run.presets import load_config

DEFAULTS = load_config("tiny").data.model_copy(update={"text_field": None})
PACKERS = {
    "gz": gzip.compress,
    "zst": zstd.compress,
    "bz2": bz2.compress,
    "xz": lambda raw: lzma.compress(raw, preset=0),
}


def sources_of(*names, **settings):
    return Sources(list(map(str, names)), DEFAULTS.model_copy(update=settings))


def rows_of(sources):
    return [row for part in sources.parts for row in part.rows()]


def reader(tmp_path):
    """The fixture `read`: saves a file and gives its rows. `read.notes` then has all that the user was told."""

    def save_and_read(name, content, **settings):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        sources = sources_of(tmp_path / name, **settings)
        rows = rows_of(sources)
        save_and_read.notes = " ".join(sources.notes)
        return rows

    return save_and_read


def saver(tmp_path, monkeypatch):
    """The fixture `save`: writes files under the working directory."""
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)

    return write


def short_id(value):
    return value[:30] if isinstance(value, str) else ""


def records(texts, field="text"):
    return [{"id": number, field: text, "language": "en"} for number, text in enumerate(texts)]


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def json_list(rows):
    return json.dumps(rows, ensure_ascii=False, indent=1)


def table(rows, separator=",", **dialect):
    writer = csv.DictWriter(file := io.StringIO(), rows[0], delimiter=separator, lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return file.getvalue()


def parquet(rows, **options):
    pq.write_table(_columns(rows), file := io.BytesIO(), row_group_size=2, **options)
    return file.getvalue()


def arrow(rows, start=pa.ipc.new_stream):
    columns = _columns(rows)
    with start(file := io.BytesIO(), columns.schema) as writer:
        writer.write_table(columns, max_chunksize=2)
    return file.getvalue()


def _columns(rows):
    return pa.table(rows) if isinstance(rows, dict) else pa.Table.from_pylist(rows)


TEXT_WRITERS = {"jsonl": json_lines, "json": json_list, "csv": table, "tsv": lambda rows: table(rows, "\t")}
WRITERS = {**TEXT_WRITERS, "parquet": parquet, "arrow": arrow, "feather": lambda rows: arrow(rows, pa.ipc.new_file)}


def saved(suffix, texts, field="text"):
    content = WRITERS[suffix](records(texts, field))
    return content.encode() if isinstance(content, str) else content
