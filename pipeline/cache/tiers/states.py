"""Recurrent states in the host and storage tiers. A state is of use only with the KV that leads up to it."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial

import cachetools

from pipeline.cache.radix import Node, RadixTree
from pipeline.cache.states import StateHit
from pipeline.cache.tiers.controller import Controller, wait_for_copy
from pipeline.cache.tiers.entry import MAX_TOKENS, Entry
from pipeline.cache.tiers.forecast import Forecast
from pipeline.cache.tiers.store import Store
from pipeline.cache.tiers.store_folder import LINK_DIGITS, StoreFolder
from pipeline.core.options import WritePolicy
from pipeline.core.step import NO_STATE, KvRows, StateRows


class StateStore(Store):
    """The states in the folder of the store `kv`. Each is an entry of one row, named for the prefix that it follows."""

    def __init__(self, kv: Store, folder: StoreFolder, model: str, state_bytes: Sequence[int], memory: int) -> None:
        super().__init__(folder, f"state of {model}", state_bytes, memory)
        self.kv, self.state_bytes = kv, sum(state_bytes)

    def read_state(self, prefix: list[int]) -> StateRows | None:
        return [layer[0] for layer in self._entry(self._name(prefix)).layers] or None

    def has_state(self, prefix: list[int]) -> bool:
        """Whether the state was recently read or written. This does not touch the files."""
        return bool(self._keys_of(self._name(prefix), may_read=False))

    def claim_state(self, prefix: list[int], state: Future[StateRows]) -> Callable[[], None]:
        """Serve a state from memory until its file is written. Returns the work that writes it."""
        name, keys = self._name(prefix), [len(prefix)]

        def rows() -> list[KvRows]:
            return [layer[None] for layer in state.result()]

        def write() -> None:
            is_written = False
            try:
                is_written = bool(self._create(name, Entry(keys, rows())))
            finally:
                with self._lock:
                    self.unwritten += not is_written
                    self._writing.pop(name, None)

        with self._lock:
            self._writing[name] = keys, rows
        return write

    def _name(self, prefix: list[int]) -> str:
        digest = hashlib.sha256(f"{self._model}\n{','.join(map(str, prefix))}".encode())
        return f"{digest.hexdigest()[:32]}-{'0' * LINK_DIGITS}"


class LowerStates:
    """The `StateTiers` of a state cache. The host holds up to `host_states`, and drops the least recently used.

    With a `forecast`, the host takes only the states that will return.
    """

    def __init__(
        self,
        tree: RadixTree,
        controller: Controller,
        host_states: int,
        store: StateStore | None,
        policy: WritePolicy,
        forecast: Forecast | None = None,
    ) -> None:
        self._forecast = forecast
        self._tree, self._controller, self._store, self._policy = tree, controller, store, policy
        self.host = cachetools.LRUCache[Node, Future[StateRows]](host_states)
        self._due: set[Node] = set()  # those whose states are on the device, known to be finite, and not yet written

    @property
    def unwritten(self) -> int:
        return self._store.unwritten if self._store else 0

    def save_points(self, length: int) -> Iterable[int]:
        """Where to save the states of a new prompt for later jobs, which the queue cannot show.

        A grid is as fine as it can be while its states take no more room than the KV between them.
        """
        points = [length - 1] if self._policy == "write_through" else []
        if self._store:
            spacing = -(-self._store.state_bytes // (self._controller.token_bytes * MAX_TOKENS)) * MAX_TOKENS
            points += range(spacing, length, spacing)
        return points

    def match(self, node: Node, keys: list[int], piece_ends: list[int], after: int) -> StateHit | None:
        """The last state past `after` in a cache hit. Storage is asked only where a state is likely."""
        last = self._tree.descend(node, keys, piece_ends[0], on_device=False)
        nodes = {ancestor.end: ancestor for ancestor in last.lineage()}
        for position in sorted((end for end in {*nodes, *piece_ends} if end > after), reverse=True):
            ending = nodes.get(position)
            if ending and ending in self.host:
                return StateHit(position, rows=wait_for_copy(self.host[ending].result))
            is_likely = position in piece_ends or (ending and ending.is_state_stored)
            if self._store and is_likely and (rows := wait_for_copy(partial(self._store.read_state, keys[:position]))):
                return StateHit(position, rows=rows)
        return None

    def mark_path(self, node: Node, min_tokens: int) -> None:
        """Choose which states to write on a path that has proved finite. Each must save at least `min_tokens`."""
        last = 0
        for ancestor in reversed(list(node.lineage())):
            if ancestor in self._due or ancestor.is_state_stored or ancestor in self.host:
                last = ancestor.end
            elif ancestor.state != NO_STATE and ancestor.end - last >= min_tokens:
                self._due.add(ancestor)
                last = ancestor.end

    def write_path(self, node: Node) -> None:
        """Write the chosen states on the way to this node. In storage, the KV before each goes first."""
        for ancestor in reversed([ancestor for ancestor in node.lineage() if ancestor in self._due]):
            if self.host.maxsize and (not self._forecast or self._forecast.state_will_return(ancestor)):
                self.host[ancestor] = self._controller.read_state(ancestor.state)
            elif not self._store and ancestor is not node:
                continue  # it is still on the device, and may be wanted by the time that it leaves
            self._due.remove(ancestor)
            if self._store:
                prefix, ancestor.is_state_stored = ancestor.path_keys(), True
                self._store.kv.extend(prefix, ancestor.path_slots(), self._controller)
                if not self._store.has_state(prefix):
                    state = self.host.get(ancestor) or self._controller.read_state(ancestor.state)
                    self._controller.store_state(self._store.claim_state(prefix, state))
