"""Finds the runs of a decoder's layers that a backend can take in one call."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple

from pipeline.backends.protocols import Activations, DenseLayer, FusedLayers, Fusion, LayerCache
from pipeline.models.layers.attention import AttentionInputs, AttentionMixer, AttentionSpec
from pipeline.models.layers.mlp import Mlp
from pipeline.models.layers.qkv import Qkv, QkvSpec

if TYPE_CHECKING:
    from pipeline.models.decoder import Layer

CachedLayer = tuple["Layer", Any]  # with its own cache or states, if it has any


class FusedRun(NamedTuple):
    """Stands for its `layers` in the decoder's list."""

    fusion: Fusion
    fused: FusedLayers
    layers: Sequence[CachedLayer]

    def lies_in(self, indexes: range) -> bool:
        return self.layers[0][0].index in indexes and self.layers[-1][0].index in indexes

    def forward(self, x: Activations, plans: dict[int, AttentionInputs]) -> None:
        """Take `x` through the layers, in place."""
        inputs = plans[self.layers[0][0].kind]
        assert inputs.plan is not None
        self.fusion.run(self.fused, x, inputs.batch, inputs.rope, inputs.plan)


def with_fused_runs(
    fusion: Fusion, layers: Sequence[CachedLayer], starts: Sequence[int] = ()
) -> Iterator[CachedLayer | FusedRun]:
    """The layers, with one entry for each run of dense ones of one spec whose caches no other layer reads.

    A new run begins at each of the sorted `starts`.
    """
    lenders = {layer.spec.cache_of for layer, _ in layers}
    for _, group in groupby(layers, lambda entry: (entry[0].kind, entry[0].spec, bisect(starts, entry[0].index))):
        alike = list(group)
        dense = [parts for layer, cache in alike if layer.index not in lenders and (parts := _dense(layer, cache))]
        fused = fusion.fuse(dense) if len(dense) == len(alike) else None
        yield from [FusedRun(fusion, fused, alike)] if fused else alike


def _dense(layer: "Layer", cache: LayerCache | None) -> DenseLayer | None:
    """The layer's parts, unless it does anything more than a `DenseLayer`."""
    spec, mixer, mlp = layer.spec.mixer, layer.mixer, layer.mlp
    if not (isinstance(spec, AttentionSpec) and isinstance(spec.projections, QkvSpec) and isinstance(mlp, Mlp)):
        return None
    if cache is None or spec.projections.gated or spec.temperature or spec.sinks:
        return None
    if mlp.activation or layer.spec.sandwich_norms or layer.spec.scaled:
        return None
    assert isinstance(mixer, AttentionMixer) and isinstance(mixer.projections, Qkv)
    qkv = mixer.projections
    query_norm, key_norm = qkv.norms or (None, None)
    attention = layer.mixer_norm, qkv.matrix, query_norm, key_norm, qkv.value_norm, mixer.output
    return DenseLayer(cache, *attention, layer.mlp_norm, mlp.gate_up, mlp.down)
