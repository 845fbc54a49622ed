"""Describes a text encoder by its features and the names of its modules. A family's file makes these specs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeline.backends.specs import EncoderActivation, TextAttention


class BranchNorms(NamedTuple):
    """The modules of the norms that a branch has: x becomes `of_sum`(x + `after`(branch(`before`(x))))."""

    before: str | None = None
    after: str | None = None
    of_sum: str | None = None


@dataclass(frozen=True)
class SelfAttentionSpec:
    attention: TextAttention
    qkv: tuple[str, ...]  # three modules, or one that fuses them
    output: str
    norms: BranchNorms
    bias: bool = True
    qk_norms: tuple[str, ...] = ()


@dataclass(frozen=True)
class EncoderMlpSpec:
    size: int
    activation: EncoderActivation
    up: tuple[str, ...]  # if gated, the gates' module and the values', or one that fuses them
    down: str
    norms: BranchNorms
    bias: bool = True
    gated: bool = False


class TableSpec(NamedTuple):
    module: str
    rows: int


@dataclass(frozen=True)
class EncoderSpec:
    """Modules are named from the backbone, and those of a layer from that layer."""

    tokens: str
    layer_list: str
    layers: tuple[tuple[SelfAttentionSpec, EncoderMlpSpec], ...]
    norm: Literal["layer", "layer_without_bias", "rms"] = "layer"
    embedding_norm: str | None = None
    final_norm: str | None = None
    positions: TableSpec | None = None
    padding_token: int | None = None  # if set, positions count on from it, and it has its own id as its position
    token_types: TableSpec | None = None
    distance_bias: TableSpec | None = None  # for each bucket of distances, what every layer's heads add to a score
    distance_buckets: tuple[int, ...] = ()  # by the key's position less the query's, with 0 in the middle

    def renames(self, weights: Iterable[str]) -> dict[str, str]:
        """Renames that bring the backbone under `model.`, whether it was saved bare or within a model with a head."""
        table = f"{self.tokens}.weight"
        found = min((name for name in weights if f".{name}".endswith(f".{table}")), key=len, default=table)
        if prefix := found.removesuffix(table):
            return {prefix: "model."}
        modules = self.tokens, self.layer_list, self.final_norm, "pooler"
        return {f"{root}.": f"model.{root}." for module in modules if module and (root := module.partition(".")[0])}
