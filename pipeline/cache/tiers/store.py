"""The storage tier: a radix tree of files, which any number of jobs may read and extend.

An entry is a run of tokens. Its name is a hash of the model and of every key up to its first. So a reader follows an
entry as far as the keys agree, and then knows the name of the next: prefixes match to the token, and nothing is listed.
"""

import hashlib
import logging
import math
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from pipeline.cache.radix import shared_length
from pipeline.cache.tiers import entry as entries
from pipeline.cache.tiers.entry import MOST_TOKENS, Damaged, Entry
from pipeline.cache.tiers.store_folder import LINK, StoreFolder
from pipeline.core.lru_cache import LruCache
from pipeline.core.step import KvRows
from pipeline.errors import first_line

KNOWN_ENTRIES = 2**14
TRUSTED_SECONDS = 30  # other jobs add and prune. A store that fails is left alone this long, and then ever longer

log = logging.getLogger("prefold")


class Store:
    def __init__(self, folder: StoreFolder, model: str, row_bytes: Sequence[int], memory: int) -> None:
        """`model` names everything but the keys that shapes keys and values. `memory` is for entries read ahead."""
        self.folder = folder
        self.unwritten = 0
        self._model, self._row_bytes = model, row_bytes
        self._read: LruCache[Entry] = LruCache(memory, lambda entry: sum(layer.nbytes for layer in entry.layers))
        self._known: OrderedDict[str, tuple[list[int], float]] = OrderedDict()  # no keys for an absent entry
        self._writing: dict[str, tuple[list[int], Callable[[], list[KvRows]]]] = {}
        self._paused_until = {"read": 0.0, "write": 0.0}
        self._faults: Counter[str] = Counter()
        self._lock = threading.Lock()

    def read(self, keys: list[int], start: int, limit: int) -> list[list[KvRows]]:
        """As much of `keys[start:limit]` as is stored and sound, in pieces. Each has rows for every layer."""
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

    def extend(self, keys: list[int], save: Callable[[int, int, Callable[..., Callable[[], None]]], None]) -> None:
        """Call `save` for each stretch of `keys` that is not stored, as `Controller.to_storage` takes it."""
        is_new = False  # what lies past a missing entry is not worth a round trip

        def visit(name: str, at: int) -> int:
            nonlocal is_new
            end = min(len(keys), (at // MOST_TOKENS + 1) * MOST_TOKENS)
            if shared := shared_length(self._keys_of(name, may_ask=not is_new), keys[at:end]):
                return shared
            if self._is_paused("write"):
                self.unwritten += 1
                return 0
            is_new = True
            save(at, end, partial(self._claim, name, keys[:end], at))
            return end - at

        self._walk(keys, len(keys), visit)

    def keep_bound(self) -> None:
        try:
            self._forget(self.folder.keep_bound())
        except OSError as error:
            self._fault("write", f"cannot be pruned ({first_line(error)})")

    def _walk(self, keys: list[int], limit: int, visit: Callable[[str, int], int]) -> None:
        """`visit` returns how many keys an entry has in common with the rest.

        An entry starts at each multiple of `MOST_TOKENS`. The last such one is the parent of those after it, whichever
        job wrote them and however they were cut.
        """
        digest, parent = hashlib.sha256(f"{self._model}\n".encode()), "0" * LINK
        at = hashed = 0
        while at < limit:
            digest.update(f"{','.join(map(str, keys[hashed : at + 1]))},".encode())
            name = f"{digest.hexdigest()[:32]}-{parent}"
            if not (shared := visit(name, at)):
                return
            at, hashed, parent = at + shared, at + 1, parent if at % MOST_TOKENS else name[:LINK]

    def _keys_of(self, name: str, may_ask: bool = True) -> list[int]:
        with self._lock:
            if name in self._writing:
                return self._writing[name][0]
            keys, asked_at = self._known.get(name, ([], -math.inf))
        if time.monotonic() - asked_at < TRUSTED_SECONDS:
            return keys
        return self._entry(name).keys if may_ask else []

    def _entry(self, name: str) -> Entry:
        if writing := self._writing.get(name):
            return Entry(writing[0], writing[1]())
        try:
            # What is remembered must not vouch for a file that may have been pruned since.
            era = time.monotonic() // TRUSTED_SECONDS, self.folder.pruned
            return self._read.get((name, era), partial(self._fetch, name))
        except LookupError:
            return Entry([], [])

    def _fetch(self, name: str) -> Entry:
        entry, asked_at = None, time.monotonic()
        try:
            content = None if self._is_paused("read") else self.folder.read(name)
            entry = None if content is None else entries.decode(name, content, self._row_bytes)
        except Damaged:
            self._fault("damage", f"has a damaged entry, {name}")
        except OSError as error:
            self._fault("read", f"cannot be read ({first_line(error)})")
        self._note(name, entry.keys if entry else [], asked_at)
        if not entry:
            raise LookupError(name)
        return entry

    def _claim(self, name: str, keys: list[int], start: int, rows: Callable[[], list[KvRows]]) -> Callable[[], None]:
        """From now on `keys[start:]` is found, in memory until its file is there."""
        with self._lock:
            self._writing[name] = keys[start:], rows
        return partial(self._write, name, keys, start, rows)

    def _write(self, name: str, keys: list[int], start: int, rows: Callable[[], list[KvRows]]) -> None:
        """If another job was first with that name, its entry stays, and ours begins where the two part."""
        end, layers = start, rows()

        def visit(name: str, at: int) -> int:
            nonlocal end
            if at < start:
                return min(start, (at // MOST_TOKENS + 1) * MOST_TOKENS) - at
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
        """Returns the keys that the name then has."""
        content = entries.encode(name, entry)
        try:
            if self._is_paused("write"):
                return []
            try:
                self._forget(self.folder.write(name, content))
            except FileExistsError:
                with suppress(LookupError):
                    return self._fetch(name).keys
                if self._is_paused("read"):  # it may be sound
                    return []
                self._forget(self.folder.write(name, content, replace=True))
        except OSError as error:
            self._fault("write", f"cannot be written ({first_line(error)})")
            return []
        self._note(name, entry.keys, time.monotonic())
        return entry.keys

    def _note(self, name: str, keys: list[int], asked_at: float) -> None:
        """Unless a later answer has come meanwhile."""
        with self._lock:
            self._known[name] = max((keys, asked_at), self._known.pop(name, ([], -math.inf)), key=lambda each: each[1])
            if len(self._known) > KNOWN_ENTRIES:
                self._known.popitem(last=False)

    def _forget(self, names: list[str]) -> None:
        with self._lock:
            for name in names:
                self._known.pop(name, None)

    def _is_paused(self, kind: str) -> bool:
        return time.monotonic() < self._paused_until[kind]

    def _fault(self, kind: str, cause: str) -> None:
        with self._lock:
            if time.monotonic() < self._paused_until.get(kind, 0):
                return
            self._paused_until[kind] = time.monotonic() + TRUSTED_SECONDS * 2 ** min(self._faults[kind], 6)
            self._faults[kind] += 1
            if self._faults[kind] == 1:
                log.warning(f"Warning: cache.storage={self.folder.url} {cause}. What it lacks is computed again.")
