"""A Parquet file as a stream of records."""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from glassformer.errors import UserError
from glassformer.text.archives import Allowance, File, damaged
from glassformer.text.files import MAX_RECORD, too_long
from glassformer.text.records import text_size
from glassformer.text.tables import unique_names

_BATCH_ROWS = 64  # few, since each row may repeat one huge value that the file holds only once
_ROW_BYTES = 64  # what even an empty row counts as, since billions of them pack to nothing


def read_parquet(file: File) -> Iterator[dict[str, Any]]:
    import pyarrow as pa

    try:
        spare, is_measured = replace(file.allowance), False
        for batch, share_read in _batches(file, file.allowance):
            if not is_measured and file.allowance.is_suspect(share_read):
                deque(_batches(file, spare), maxlen=0)
                is_measured = True
            names = unique_names(batch.schema.names)
            rows = list(zip(*map(_values_of, batch.columns), strict=True))
            is_large = batch.get_total_buffer_size() > MAX_RECORD
            if is_large and max(map(text_size, rows)) > MAX_RECORD:
                raise too_long(file.name)
            yield from (dict(zip(names, row, strict=True)) for row in rows)
    except UserError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise damaged(file.name, "Parquet", error) from error


def _values_of(column: Any) -> list[Any]:
    import pyarrow as pa

    if pa.types.is_temporal(column.type):  # no text, and Python has no time in nanoseconds
        return [None] * len(column)
    if pa.types.is_binary(column.type):  # older writers do not mark their strings
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.string())
    return column.to_pylist()


def _batches(file: File, allowance: Allowance) -> Iterator[tuple[Any, float]]:
    """Each with the share of the rows that has been read."""
    import pyarrow.parquet as pq

    # Without the buffer, a whole row group is read at once.
    reader = pq.ParquetFile(
        file.seekable, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
    )
    allowance.spend(_ROW_BYTES * reader.metadata.num_rows)
    groups = map(reader.metadata.row_group, range(reader.num_row_groups))
    replace(allowance).spend(sum(group.total_byte_size for group in groups))
    for number, batch in enumerate(reader.iter_batches(_BATCH_ROWS, use_threads=False)):
        allowance.spend(batch.get_total_buffer_size())
        yield batch, number * _BATCH_ROWS / max(1, reader.metadata.num_rows)
