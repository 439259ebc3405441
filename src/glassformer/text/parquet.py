"""A Parquet file as a stream of records."""

from collections import deque
from collections.abc import Iterator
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
        for batch in _batches(file, file.allowance):
            # Unpacking is far quicker than what follows it, so running ahead finds the limit soon.
            if file.allowance.is_suspect and not is_measured:
                deque(_batches(file, spare), maxlen=0)
                is_measured = True
            names = unique_names(batch.schema.names)
            # Python has no time in nanoseconds.
            columns = (
                x.cast(pa.string()) if pa.types.is_timestamp(x.type) else x for x in batch.columns
            )
            rows = list(zip(*(column.to_pylist() for column in columns), strict=True))
            is_large = batch.get_total_buffer_size() > MAX_RECORD
            if is_large and max(map(text_size, rows)) > MAX_RECORD:
                raise too_long(file.name)
            yield from (dict(zip(names, row, strict=True)) for row in rows)
    except UserError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise damaged(file.name, "Parquet", error) from error


def _batches(file: File, allowance: Allowance) -> Iterator[Any]:
    import pyarrow.parquet as pq

    # Without the buffer, a whole row group is read at once.
    reader = pq.ParquetFile(file.seekable, buffer_size=1 << 20, pre_buffer=False)
    allowance.spend(_ROW_BYTES * reader.metadata.num_rows)
    groups = map(reader.metadata.row_group, range(reader.num_row_groups))
    replace(allowance).spend(sum(group.total_byte_size for group in groups))
    for batch in reader.iter_batches(_BATCH_ROWS, use_threads=False):
        allowance.spend(batch.get_total_buffer_size())
        yield batch
