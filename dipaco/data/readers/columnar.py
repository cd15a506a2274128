"""Parquet and Arrow. Only this module imports pyarrow, and only when such a file is read."""

import os
from collections.abc import Callable, Iterator
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from dipaco.data.readers.compression import check_expansion, most_unpacked
from dipaco.data.readers.fields import SAMPLE_RECORDS, choose_field
from dipaco.data.readers.reading import MAX_RECORD_CHARACTERS, TOO_LONG, Reading, Row
from dipaco.run.errors import DipacoError, plain

ROWS_AT_ONCE = 32
_MAX_VALUE_BYTES = 4 * MAX_RECORD_CHARACTERS
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"

Batches = Callable[[list[str]], Iterator[pa.RecordBatch]]  # given the columns that they must have


class _Meter:
    """Counts the text itself: a dictionary repeats a value at no cost, and no metadata shows it."""

    def __init__(self, stored: int, reading: Reading) -> None:
        self._name, self._stored, self._total = reading.name, stored, 0

    def add(self, size: int) -> None:
        self._total += size
        check_expansion(self._name, self._stored, self._total)


def read_columnar(file: IO[bytes], kind: str, reading: Reading) -> Iterator[Row]:
    reading.unit = "row"
    number = 0
    try:
        size = file.seek(0, os.SEEK_END)
        schema, batches = _parquet(file, reading) if kind == "Parquet" else _arrow(file, reading)
        field = _text_column(schema, batches, _Meter(size, reading), reading)
        meter = _Meter(size, reading)
        for batch in batches([field]):
            for value in _values(batch.column(field), meter):
                number += 1
                yield reading.bad(number, TOO_LONG, "Split it") if value is TOO_LONG else reading.row(number, value)
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.errno:
            raise  # the disk or the network failed, not the data
        where = f" after row {number}" if number else ""
        cause = plain(str(error).strip(), 150)
        raise DipacoError(f"{reading.name} is damaged{where}, or is not {kind} ({cause}). Get a whole copy.") from None


def _parquet(file: IO[bytes], reading: Reading) -> tuple[pa.Schema, Batches]:
    # With a buffer and no read-ahead, it holds a page at a time, however large the row groups are.
    parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)

    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        for index in range(parquet.num_row_groups):
            group, rows = parquet.metadata.row_group(index), ROWS_AT_ONCE
            for chunk in map(group.column, range(group.num_columns)):
                if chunk.path_in_schema in columns:
                    stored, unpacked = chunk.total_compressed_size, chunk.total_uncompressed_size
                    check_expansion(reading.name, stored, unpacked)
                    rows = min(rows, most_unpacked(stored) // max(1, unpacked))  # each row may repeat all of it
            yield from parquet.iter_batches(rows, [index], columns, use_threads=False)

    return parquet.schema_arrow, batches


def _arrow(file: IO[bytes], reading: Reading) -> tuple[pa.Schema, Batches]:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - len(_END_OF_STREAM)))
    is_stream = not (end := file.read()).endswith(b"ARROW1")
    if is_stream and end != _END_OF_STREAM:  # pyarrow takes a stream that is cut between batches for whole
        raise pa.ArrowInvalid("it has no end mark")

    def opened(fields: list[int]) -> pa.ipc.RecordBatchStreamReader | pa.ipc.RecordBatchFileReader:
        file.seek(0)
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file, options=options)

    schema = opened([]).schema

    def batches(columns: list[str]) -> Iterator[pa.RecordBatch]:
        reader = opened([index for index, name in enumerate(schema.names) if name in columns])
        for batch in reader if is_stream else map(reader.get_batch, range(reader.num_record_batches)):
            check_expansion(reading.name, size, batch.get_total_buffer_size())
            yield batch

    return schema, batches


def _text_column(schema: pa.Schema, batches: Batches, meter: _Meter, reading: Reading) -> str:
    strings = [field.name for field in schema if _holds_text(field.type)]
    nested = [field.name for field in schema if pa.types.is_nested(field.type) and "string" in str(field.type)]

    def sample() -> Iterator[dict[str, object]]:
        count = 0
        for batch in batches(strings + nested) if strings else ():
            for name, column in zip(batch.schema.names, batch[: SAMPLE_RECORDS - count].columns, strict=True):
                for value in _values(column, meter) if _holds_text(column.type) else _nested_values(column):
                    yield {name: value}
            if (count := count + len(batch)) >= SAMPLE_RECORDS:
                return

    field = choose_field(schema.names, sample(), reading.name, reading)
    if field not in strings:
        raise DipacoError(
            f"The column {plain(field)!r} of {reading.name} holds {plain(str(schema.field(field).type), 60)}, "
            "not text. Name another with --set data.text_field=NAME."
        )
    return field


def _holds_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _holds_text(kind.value_type)
    return kind in (pa.null(), pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary())


def _nested_values(column: pa.Array) -> list[object]:
    column.validate(full=True)
    return list(column.to_pylist())


def _values(column: pa.Array, meter: _Meter) -> Iterator[str | None]:
    """As bytes first, so that invalid UTF-8 spoils only its own row. A value too long to convert gives `TOO_LONG`."""
    as_bytes = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary(), pa.string_view(): pa.binary_view()}
    if column.type in as_bytes:
        column = column.view(as_bytes[column.type])
    column.validate(full=True)  # damaged offsets would crash the process
    for scalar in column:
        value = scalar.value if isinstance(scalar, pa.DictionaryScalar) else scalar
        if not value.is_valid:
            yield None
        elif (buffer := value.as_buffer()).size > _MAX_VALUE_BYTES:
            yield TOO_LONG
        else:
            meter.add(buffer.size)
            yield str(buffer, "utf-8", "surrogateescape")
