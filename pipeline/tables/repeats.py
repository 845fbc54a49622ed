"""Repeats rows for their samples, without copying a large cell for all of them at once."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

BATCH_BYTES = 4 * 2**20


def repeated(rows: pa.RecordBatch, times: int, offset: int = 0) -> Iterator[tuple[int, pa.RecordBatch]]:
    """Repeat each row `times` times, in batches of bounded size. Yields each batch with its offset in the whole."""
    if times == 1:
        yield offset, rows
    elif rows.nbytes * times <= BATCH_BYTES:
        yield offset, rows.take(np.repeat(np.arange(len(rows)), times))
    elif half := len(rows) // 2:
        yield from repeated(rows[:half], times, offset)
        yield from repeated(rows[half:], times, offset + half * times)
    else:  # one large row, whose batches are slices of the same memory
        count = max(BATCH_BYTES // rows.nbytes, 1)
        block = rows.take(np.zeros(count, np.int64))
        yield from ((offset + done, block.slice(0, times - done)) for done in range(0, times, count))
