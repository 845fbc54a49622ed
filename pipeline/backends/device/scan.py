"""A scan as matrix products: tokens interact directly within a chunk, and through the state between chunks."""

from math import inf

from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.device.waves import CHUNK


class ChunkedScan:
    """One block's queries, keys and decays. Arrays come and go as [spans, tokens, heads, size].

    Inside they are [spans, key heads, heads of a key, chunks, tokens, size], so that shared keys are broadcast.
    """

    def __init__(self, xp: Arrays, queries: Array, keys: Array, log_decays: Array) -> None:
        self._xp, self._key_heads, self._chunk = xp, keys.shape[2], min(CHUNK, keys.shape[1])
        self.queries, self.keys = self.split(queries), self.split(keys)
        totals, positions = self.split(log_decays).cumsum(-2), xp.arange(self._chunk)
        # What is left of a write: at each later token of its chunk, and at the chunk's end.
        self.between = xp.exp(xp.where(positions[:, None] >= positions, totals - totals.swapaxes(-1, -2), -inf))
        self._to_end = xp.exp(totals[..., -1:, :] - totals)
        self.from_start = xp.exp(totals)  # what is left of the chunk's first state at each token

    def split(self, x: Array) -> Array:
        spans, tokens, heads, size = x.shape
        by_head = x.swapaxes(1, 2)
        return by_head.reshape(spans, self._key_heads, heads // self._key_heads, tokens // self._chunk, -1, size)

    def run(self, states: Array, writes: Array, lookups: Array | None = None) -> tuple[Array, Array]:
        """The results and the last states, given what each token writes, already split.

        With `lookups`, a token writes that less what its chunk's first state returns for its lookup.
        """
        spans, heads, value_size, _ = shape = states.shape
        state, results = states.reshape(spans, self._key_heads, -1, *shape[2:]), []
        scores = self.queries @ self.keys.swapaxes(-1, -2) * self.between
        queries, keys = self.queries * self.from_start, self.keys * self._to_end
        for chunk in range(writes.shape[3]):
            at, by_key = (slice(None), slice(None), slice(None), chunk), state.swapaxes(-1, -2)
            written = writes[at] if lookups is None else writes[at] - lookups[at] @ by_key
            results.append(queries[at] @ by_key + scores[at] @ written)
            state = state * self.from_start[at][..., -1:, :] + written.swapaxes(-1, -2) @ keys[at]
        joined = self._xp.concatenate(results, 3).reshape(spans, heads, -1, value_size)
        return joined.swapaxes(1, 2), state.reshape(shape)


def scan_one_token(
    states: Array, queries: Array, keys: Array, values: Array, decays: Array, strengths: Array | None = None
) -> tuple[Array, Array]:
    """The same for spans of one token, such as decoding rows. With `strengths`, it follows the delta rule."""
    spans, _, key_heads, key_size = keys.shape

    def columns(x: Array) -> Array:
        return x.reshape(spans, key_heads, -1, x.shape[-1], 1)

    state, written = states.reshape(spans, key_heads, -1, values.shape[-1], key_size) * columns(decays), columns(values)
    if strengths is not None:
        written = (written - state @ columns(keys)) * columns(strengths)
    state = state + written * columns(keys).swapaxes(-1, -2)
    return (state @ columns(queries)).reshape(values.shape), state.reshape(states.shape)
