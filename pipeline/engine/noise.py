"""The random numbers that tokens are sampled with. Each is a hash, so no other row or order of work can change it."""

import hashlib
import struct
from array import array
from collections.abc import Iterable, Sequence

_HASH, _ZERO = hashlib.blake2b(digest_size=8), bytes(8)


def uniforms(seeds: Sequence[bytes], positions: Iterable[int]) -> "array[float]":
    """A number in [0, 1) for the token after each position. That of an empty seed is 0."""
    if not any(seeds):
        return array("d", _ZERO * len(seeds))
    digests = []
    for seed, position in zip(seeds, positions, strict=True):
        noise = _HASH.copy()  # which is quicker than making one
        noise.update(seed + b"%d" % (position + 1))
        digests.append(noise.digest() if seed else _ZERO)
    return array("d", [(bits >> 11) * 2.0**-53 for bits in struct.unpack(f">{len(seeds)}Q", b"".join(digests))])
