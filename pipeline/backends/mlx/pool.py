"""A layer's cache, which MLX updates in place only while nothing else holds its buffer.

A gather holds the buffer until the device has run it. So within a step every write comes before every read, and a
step starts only when the one before it has ended. Otherwise each write would copy the whole pool.
"""

from dataclasses import dataclass

import mlx.core as mx

from pipeline.backends.device.backend import Pool

FIRST_SLOTS = 4096


@dataclass
class MlxPool(Pool):
    capacity: int
    # A copy is a read and then a write, so its write waits for the next step: the slots, and their rows.
    postponed: tuple[mx.array, mx.array] | None = None

    def grow(self, slots: int) -> None:
        """MLX fills what it allocates, so memory is taken as the job needs it, doubling each time."""
        held, *shape = self.rows.shape
        if slots > held:
            wanted = min(self.capacity, max(slots, 2 * held, FIRST_SLOTS))
            self.rows = mx.concatenate([self.rows, mx.zeros((wanted - held, *shape), self.rows.dtype)])
            mx.eval(self.rows)  # so that only one layer is held twice

    def store(self, slots: mx.array, rows: mx.array, copies: tuple[mx.array, mx.array] | None) -> None:
        if self.postponed:
            self.rows[self.postponed[0]] = self.postponed[1]
        self.rows[slots] = rows
        self.postponed = (copies[1], self.rows[copies[0]]) if copies else None

    def gather(self, heads: mx.array) -> mx.array:
        return mx.take(self.rows.reshape(-1, self.attention.head_size), heads, axis=0)

    @staticmethod
    def heads_of(slots: mx.array, key_heads: int) -> mx.array:
        """From [blocks, keys] to [2, blocks, heads, keys], so that `gather` gives what attention reads, uncopied."""
        return slots[:, None, :] * (2 * key_heads) + mx.arange(2 * key_heads).reshape(2, 1, key_heads, 1)
