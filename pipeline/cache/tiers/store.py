"""The storage tier: a radix tree of files, which any number of jobs may read and extend.

An entry is a run of tokens. Its name is a hash of the model and of the prompt's cache keys up to its first. A reader
follows an entry as far as the keys agree, and can then name the next. So prefixes match to the token, with no listing.
"""

import hashlib
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import cachetools

from pipeline.cache.prefixes import shared_length
from pipeline.cache.tiers import entry as entries
from pipeline.cache.tiers.controller import Controller, PendingRows
from pipeline.cache.tiers.entry import MAX_TOKENS, Damaged, Entry
from pipeline.cache.tiers.store_folder import LINK_DIGITS, StoreFolder
from pipeline.core.lru_cache import LruCache
from pipeline.core.step import KvRows
from pipeline.errors import first_line

KNOWN_ENTRIES = 2**14
# Other jobs add and prune, so what was read is trusted only this long. It is also the first pause after a failure.
TRUSTED_SECONDS = 30

log = logging.getLogger("prefold")


class Store:
    def __init__(self, folder: StoreFolder, model: str, row_bytes: Sequence[int], memory: int) -> None:
        """`model` names all that the KV depends on besides the prompt. `memory` is the bytes for prefetched entries."""
        self.folder = folder
        self.unwritten = 0  # how many writes failed or were skipped
        self._model, self._row_bytes = model, row_bytes
        self._entries: LruCache[Entry] = LruCache(memory, lambda entry: sum(layer.nbytes for layer in entry.layers))
        # By name, an entry's keys (none if it is absent) and when they were read.
        self._known = cachetools.LRUCache[str, tuple[list[int], float]](KNOWN_ENTRIES)
        self._writing: dict[str, tuple[list[int], PendingRows]] = {}
        self._paused_until = {"read": 0.0, "write": 0.0}
        self._faults: Counter[str] = Counter()
        self._lock = threading.Lock()

    def read(self, keys: list[int], start: int, limit: int) -> list[list[KvRows]]:
        """The KV of as much of `keys[start:limit]` as is stored intact, in pieces that have rows for every layer."""
        pieces = []

        def visit(name: str, at: int) -> int:
            if at + (shared := shared_length(self._keys_of(name), keys[at:limit])) <= start or not shared:
                return shared
            entry = self._entry(name)
            shared = shared_length(entry.keys, keys[at:limit])
            if at + shared > max(at, start):
                pieces.append([layer[max(start - at, 0) : shared] for layer in entry.layers])
            return shared

        self._walk(keys, limit, visit)
        return pieces

    def extend(self, keys: list[int], slots: Sequence[int], controller: Controller) -> None:
        """Have the controller copy from `slots` the parts of this prompt that are not stored yet."""
        is_new = False  # what lies past a missing entry is not worth a round trip

        def visit(name: str, at: int) -> int:
            nonlocal is_new
            end = min(len(keys), (at // MAX_TOKENS + 1) * MAX_TOKENS)
            if shared := shared_length(self._keys_of(name, may_read=not is_new), keys[at:end]):
                return shared
            if self._is_paused("write"):
                self.unwritten += 1
                return 0
            is_new = True
            controller.to_storage(slots[at:end], partial(self._claim, name, keys[:end], at))
            return end - at

        self._walk(keys, len(keys), visit)

    def enforce_size(self) -> None:
        try:
            self._forget(self.folder.enforce_size())
        except OSError as error:
            self._fault("write", f"cannot be pruned ({first_line(error)})")

    def _walk(self, keys: list[int], limit: int, visit: Callable[[str, int], int]) -> None:
        """Call `visit(name, position)` for each entry along the keys. It returns how many match, and 0 ends the walk.

        An entry starts at each multiple of `MAX_TOKENS`. The last such one is the parent of those after it, whichever
        job wrote them and however they were cut.
        """
        digest, parent = hashlib.sha256(f"{self._model}\n".encode()), "0" * LINK_DIGITS
        at = hashed = 0
        while at < limit:
            digest.update(f"{','.join(map(str, keys[hashed : at + 1]))},".encode())
            name = f"{digest.hexdigest()[:32]}-{parent}"
            if not (shared := visit(name, at)):
                return
            at, hashed, parent = at + shared, at + 1, parent if at % MAX_TOKENS else name[:LINK_DIGITS]

    def _keys_of(self, name: str, may_read: bool = True) -> list[int]:
        """An entry's keys, from memory where possible. Empty if it is absent."""
        with self._lock:
            if name in self._writing:
                return self._writing[name][0]
            keys, read_at = self._known.get(name, ([], -math.inf))
        if time.monotonic() - read_at < TRUSTED_SECONDS:
            return keys
        return self._entry(name).keys if may_read else []

    def _entry(self, name: str) -> Entry:
        if writing := self._writing.get(name):
            return Entry(writing[0], writing[1]())
        try:
            # An entry in memory expires with time and with each pruning, since its file may have gone.
            era = time.monotonic() // TRUSTED_SECONDS, self.folder.pruned
            return self._entries.get((name, era), partial(self._fetch, name))
        except LookupError:
            return Entry([], [])

    def _fetch(self, name: str) -> Entry:
        entry, read_at = None, time.monotonic()
        try:
            content = None if self._is_paused("read") else self.folder.read(name)
            entry = None if content is None else entries.decode(name, content, self._row_bytes)
        except Damaged:
            self._fault("damage", f"has a damaged entry, {name}")
        except OSError as error:
            self._fault("read", f"cannot be read ({first_line(error)})")
        self._remember(name, entry.keys if entry else [], read_at)
        if not entry:
            raise LookupError(name)
        return entry

    def _claim(self, name: str, keys: list[int], start: int, rows: PendingRows) -> Callable[[], None]:
        """Serve `keys[start:]` from memory until its file is written. Returns the work that writes it."""
        with self._lock:
            self._writing[name] = keys[start:], rows
        return partial(self._write, name, keys, start, rows)

    def _write(self, name: str, keys: list[int], start: int, rows: PendingRows) -> None:
        """Write `keys[start:]`. If another job took the name first, its entry stays and ours begins where they part."""
        end, layers = start, rows()

        def visit(name: str, at: int) -> int:
            nonlocal end
            if at < start:
                return min(start, (at // MAX_TOKENS + 1) * MAX_TOKENS) - at
            entry = Entry(keys[at:], [layer[at - start :] for layer in layers])
            end += (shared := shared_length(self._create(name, entry), entry.keys))
            return shared

        try:
            self._walk(keys, len(keys), visit)
        finally:
            with self._lock:
                self.unwritten += end < len(keys)
                del self._writing[name]

    def _create(self, name: str, entry: Entry) -> list[int]:
        """Write an entry unless an intact one has its name. Returns the keys that are then under that name."""
        content = entries.encode(name, entry)
        try:
            if self._is_paused("write"):
                return []
            try:
                self._forget(self.folder.write(name, content))
            except FileExistsError:
                with suppress(LookupError):
                    return self._fetch(name).keys
                if self._is_paused("read"):  # it could not be read, and may be intact
                    return []
                self._forget(self.folder.write(name, content, replace=True))
        except OSError as error:
            self._fault("write", f"cannot be written ({first_line(error)})")
            return []
        self._remember(name, entry.keys, time.monotonic())
        return entry.keys

    def _remember(self, name: str, keys: list[int], read_at: float) -> None:
        with self._lock:
            if name not in self._known or self._known[name][1] <= read_at:  # another thread may have read it later
                self._known[name] = keys, read_at

    def _forget(self, names: list[str]) -> None:
        with self._lock:
            for name in names:
                self._known.pop(name, None)

    def _is_paused(self, kind: str) -> bool:
        return time.monotonic() < self._paused_until[kind]

    def _fault(self, kind: str, cause: str) -> None:
        """Pause this kind of access, for twice as long after each failure, and warn the first time."""
        with self._lock:
            if time.monotonic() < self._paused_until.get(kind, 0):
                return
            self._paused_until[kind] = time.monotonic() + TRUSTED_SECONDS * 2 ** min(self._faults[kind], 6)
            self._faults[kind] += 1
            if self._faults[kind] == 1:
                log.warning(f"Warning: cache.storage={self.folder.url} {cause}. What it lacks is computed again.")
