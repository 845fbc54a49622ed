"""Finds the runs of a decoder's layers that a backend can take in one call."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from pipeline.backends.protocols import Activations, DenseLayer, FusedLayers, Fusion, LayerCache
from pipeline.backends.specs import CacheSpec
from pipeline.models.layers.attention import AttentionInputs, AttentionMixer, AttentionSpec
from pipeline.models.layers.mlp import Mlp
from pipeline.models.layers.qkv import Qkv, QkvSpec

if TYPE_CHECKING:
    from pipeline.models.decoder import Layer


class FusedRun(NamedTuple):
    fusion: Fusion
    layers: FusedLayers
    end: int  # the index of the layer after it

    def run(self, x: Activations, inputs: AttentionInputs) -> int:
        """Take `x` through the layers in place, and return `end`."""
        assert inputs.plan is not None
        self.fusion.run(self.layers, x, inputs.batch, inputs.rope, inputs.plan)
        return self.end


def fused_runs(fusion: Fusion, layers: Sequence["Layer"], caches: Sequence[LayerCache]) -> dict[int, FusedRun]:
    """Each run of dense layers of one spec, by the index of its first. `caches` are those of the paged layers."""
    paged = [layer.index for layer in layers if isinstance(layer.cache, CacheSpec)]
    own_caches, runs = dict(zip(paged, caches, strict=True)), {}
    for _, group in groupby(layers, lambda layer: (layer.kind, layer.spec)):
        alike = list(group)
        dense = [parts for layer in alike if (parts := _dense(layer, own_caches.get(layer.index)))]
        if len(dense) == len(alike) and (fused := fusion.fuse(dense)):
            runs[alike[0].index] = FusedRun(fusion, fused, alike[-1].index + 1)
    return runs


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
