"""What the shared decoder needs of a layer's two parts: the token mixer, and the feed-forward part after it.

Each kind of part has a file in this folder. Its spec is a frozen dataclass that a family fills in, and that loads the
part. Layers with equal specs share what is prepared for a step.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pipeline.backends.protocols import Activations, Backend, Batch, Matrix, Norm
from pipeline.backends.recurrence import StateSpec
from pipeline.backends.specs import CacheSpec
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.names import WeightNames

Project = Callable[[Matrix], Activations]  # multiplies the layer's normalised input, with any LoRA adapters


class Linear(Protocol):
    """`Operations.linear`, or a version of it that adds LoRA adapters."""

    def __call__(
        self, x: Activations, matrix: Matrix, norm: Norm | None = None, add_to: Activations | None = None
    ) -> Activations: ...


class Mixer(Protocol):
    """The token mixer of a layer: attention, or a recurrence.

    It runs in two halves, since in the last layer that has a cache only the tokens with outputs need the second.
    """

    @property
    def output(self) -> Matrix:
        """The projection from the result of `read` to the residual stream."""

    def write(self, project: Project, cache: Any, plan: Any) -> Sequence[Activations]:
        """Bring the cache up to date with every token, and return what `read` needs, with a row for each token."""

    def read(self, written: Sequence[Activations], cache: Any, plan: Any) -> Activations:
        """Compute the input of `output`, from those rows of `written` that continue through the model."""


class MixerSpec(Protocol):
    @property
    def cache(self) -> CacheSpec | StateSpec | None:
        """What to allocate for the layer. None if it reads another layer's cache."""

    def stacks(self, hidden: int, names: WeightNames) -> Sequence[Stack]:
        """The matrices that `load` gets from `LayerLoader.matrix`. An adapter may change their projections."""

    def load(self, loader: LayerLoader) -> Mixer: ...

    def prepare(self, backend: Backend, batch: Batch, only: Sequence[int] | None) -> Any:
        """Plan and upload for a step. `read` will get every token, or `only` those at these indexes, perhaps none."""


class FeedForward(Protocol):
    """The part that treats each token by itself: an MLP, or experts."""

    def forward(self, x: Activations, norm: Norm, linear: Linear, add_to: Activations | None) -> Activations:
        """Normalise `x`, apply the part, and add to `add_to`, which may be overwritten and may be `x`."""


class FeedForwardSpec(Protocol):
    @property
    def routed_size(self) -> int:
        """The summed sizes of the experts that one token is routed to. They are not among the `stacks`."""

    def stacks(self, hidden: int, names: WeightNames) -> Sequence[Stack]:
        """As for a mixer."""

    def load(self, loader: LayerLoader) -> FeedForward: ...
