"""Start-up trials: a fast path is used only if it runs here, and gives the plain path's answer."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import NamedTuple

DISAGREES = "its answers differ from the plain path's"
log = logging.getLogger("prefold")

Trial = Callable[[], bool]  # imports and runs the fast path, and says whether it agreed


class Outcome(NamedTuple):
    name: str
    shape: Hashable
    fault: str  # empty if it passed


class DeviceTrials(ABC):
    """The start-up trials of one backend. Each runs once, before the first use of its fast path."""

    def __init__(self) -> None:
        self._faults: dict[tuple[str, Hashable], str] = {}
        self._warned: set[str] = set()

    @property
    def outcomes(self) -> list[Outcome]:
        return [Outcome(name, shape, fault) for (name, shape), fault in self._faults.items()]

    @property
    def dropped(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.fault]

    def passes(self, name: str, shape: Hashable, trial: Trial) -> bool:
        """Whether `name`, as in "Triton's RMS norm", may serve this shape. If not, it is dropped."""
        if fault := self.fault(name, shape, trial):
            self.drop(name, shape, fault)
        return not fault

    def drop(self, name: str, shape: Hashable, fault: str) -> None:
        """Record a fault, which may have come after the trial. Each new one gives one warning."""
        self._faults[name, shape] = fault
        # A fault of the compiler itself, such as its absence, is the same for every kernel.
        if (cause := name if fault == DISAGREES else fault) not in self._warned:
            self._warned.add(cause)
            log.warning(f"Warning: {name} cannot run: {fault}. A slower path takes its place.")

    def fault(self, name: str, shape: Hashable, trial: Trial) -> str:
        """Why the fast path may not serve this shape, or an empty string. This gives no warning."""
        if (name, shape) not in self._faults:
            self._faults[name, shape] = self._run(name, trial)
        return self._faults[name, shape]

    @abstractmethod
    def _run(self, name: str, trial: Trial) -> str:
        """The trial's fault, or an empty string."""
