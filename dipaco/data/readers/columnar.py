"""Reads Parquet and Arrow files. Only this module imports pyarrow, and it is loaded only for such a file."""

import os
from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from dipaco.data.readers.chats import ROLE_KEYS
from dipaco.data.readers.fields import choose, label_path, path_to
from dipaco.data.readers.labels import labelled_row
from dipaco.data.readers.reading import NAME_THE_FIELD, Reading, Row, most_unpacked
from dipaco.run.errors import DipacoError, plain

ROWS_AT_ONCE = 32
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_columnar(file: IO[bytes], kind: str, reading: Reading) -> Iterator[Row]:
    reading.unit = "row"
    number, total, size = 0, 0, file.seek(0, os.SEEK_END)
    try:
        # With a buffer and no read-ahead, it holds a page at a time, however large the row groups are.
        options = {"buffer_size": 1 << 20, "pre_buffer": False, "page_checksum_verification": True}
        parquet = pq.ParquetFile(file, **options) if kind == "Parquet" else None
        schema = parquet.schema_arrow if parquet else _arrow(file, size, []).schema
        fields = choose(members := _members(schema), reading.name, reading)
        paths = [path_to(name, dict(members)) for name in fields.names]
        by = label_path(members, reading)
        read = [*paths, by] if by and by not in paths else paths
        batches = _groups(parquet, size, read, reading) if parquet else _batches(file, size, schema, read, reading)
        for batch in batches:
            columns = [_column(batch, path, bool(fields.parts), reading) for path in paths]
            labels = map(_value, _column(batch, by, True, reading)) if by else [None] * len(batch)
            for label, *scalars in zip(labels, *columns, strict=True):
                values, number = list(map(_value, scalars)), number + 1
                total += sum(len(value if isinstance(value, str) else repr(value)) for value in values if value)
                reading.check_expansion(size, total)  # a dictionary repeats a value, and no metadata shows it
                yield labelled_row(fields.row(number, values, reading), number, label, reading)
    except (pa.ArrowException, OSError, UnicodeDecodeError, KeyError, OverflowError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the disk or the network failed, not the data
        where, cause = f" after row {number}" if number else "", plain(str(error).strip(), 150)
        raise DipacoError(f"{reading.name} is damaged{where}, or is not {kind} ({cause}). Get a whole copy.") from None


def _members(fields: Iterable[pa.Field]) -> list[tuple[str, object]]:
    """Describe a schema in the form that `choose` takes, with a dict for each struct."""
    return [(each.name, dict(_members(each.type)) if pa.types.is_struct(each.type) else "") for each in fields]


def _groups(parquet: pq.ParquetFile, size: int, paths: list[list[str]], reading: Reading) -> Iterator[pa.RecordBatch]:
    """Yield batches of a Parquet file's chosen columns, within the limit on expansion."""
    for index in range(parquet.num_row_groups):
        # Not by the column, as pyarrow aborts the process when asked about one whose statistics are damaged.
        reading.check_expansion(size, unpacked := parquet.metadata.row_group(index).total_byte_size)
        rows = min(ROWS_AT_ONCE, most_unpacked(size) // max(1, unpacked))  # each row may repeat all of it
        yield from parquet.iter_batches(rows, [index], [".".join(path) for path in paths], use_threads=False)


def _arrow(file: IO[bytes], size: int, columns: list[int]) -> pa.RecordBatchStreamReader | pa.RecordBatchFileReader:
    """Open an Arrow file or stream. With no `columns`, it reads them all."""
    file.seek(max(0, size - len(_END_OF_STREAM)))
    is_stream = not (end := file.read()).endswith(b"ARROW1")
    if is_stream and end != _END_OF_STREAM:  # pyarrow takes a stream that is cut between batches for whole
        raise pa.ArrowInvalid("it has no end mark")
    file.seek(0)
    options = pa.ipc.IpcReadOptions(included_fields=columns, use_threads=False)
    return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file, options=options)


def _batches(
    file: IO[bytes], size: int, schema: pa.Schema, paths: list[list[str]], reading: Reading
) -> Iterator[pa.RecordBatch]:
    """Yield batches of an Arrow file's chosen columns, within the limit on expansion."""
    reader = _arrow(file, size, sorted({schema.names.index(path[0]) for path in paths}))
    is_stream = isinstance(reader, pa.RecordBatchStreamReader)
    for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
        reading.check_expansion(size, batch.get_total_buffer_size())
        yield batch


def _column(batch: pa.RecordBatch, path: list[str], may_nest: bool, reading: Reading) -> pa.Array:
    """Return the validated column at a path, with strings as bytes."""
    column = batch.column(path[0])
    for name in path[1:]:
        column.validate()
        column = column.flatten()[column.type.get_field_index(name)]  # unlike `field`, it keeps the outer nulls
    if pa.types.is_nested(column.type) and not (may_nest or _has_roles(column.type)):
        held = plain(str(column.type), 60)
        raise DipacoError(f"{reading.name} has {held} in {plain('.'.join(path))!r}, not text. So {NAME_THE_FIELD}.")
    as_bytes = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}
    if column.type in as_bytes:  # so that invalid UTF-8 spoils only its own row
        column = column.view(as_bytes[column.type])
    column.validate(full=True)  # damaged offsets would crash the process
    return column


def _has_roles(kind: pa.DataType) -> bool:
    inside = (kind.field(number) for number in range(kind.num_fields))
    return any(each.name in ROLE_KEYS or _has_roles(each.type) for each in inside)


def _value(scalar: pa.Scalar) -> object:
    value = scalar.as_py()
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
