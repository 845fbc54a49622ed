"""The least work that a dense model must do, and from that, the model and the rows that a device can time."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from benchmarks import shapes, workloads

NUMBER_BYTES = 2
MODELS = {
    "Qwen3-8B": shapes.QWEN3_8B,
    "Qwen3-4B": shapes.QWEN3_4B,
    "Qwen3-1.7B": shapes.QWEN3_1_7B,
    "Qwen3-0.6B": shapes.QWEN3_0_6B,
}
TINY = shapes.QWEN3_0_6B | {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
WEIGHT_SHARE = 0.45  # the most of the free memory that goes to weights
BATCH_SHARE = 1 / 3  # of the rest, for a batch of an engine that has no pages
FLOOR_SECONDS = 12  # the most that all the workloads may take at the device's peaks, if no prefix is reused
DIVISORS, LAST_DIVISORS = (1, 2, 4, 8), (16, 32)  # of the rows. The last are for when there is no smaller model


class Peaks(NamedTuple):
    bytes_per_second: float
    flops: float


@dataclass(frozen=True)
class Model:
    """Counts from a config. A multiplication and an addition are two operations."""

    config: dict[str, Any]

    @property
    def stored_bytes(self) -> int:
        tables = 1 if self.config.get("tie_word_embeddings", True) else 2
        return (self._layers * self._layer_weights + tables * self._table_weights) * NUMBER_BYTES

    @property
    def token_bytes(self) -> int:
        """Of one token's keys and values."""
        return self._layers * 2 * self._width("num_key_value_heads") * NUMBER_BYTES

    def decode_bytes(self, rows: int, context: int) -> int:
        """A step reads the layers and the head once, and the rows' keys and values."""
        weights = self._layers * self._layer_weights + self._table_weights
        return weights * NUMBER_BYTES + rows * context * self.token_bytes

    def prefill_flops(self, length: int) -> int:
        """Of one prompt, with causal attention. The last layer is left out, since Prefold skips most of it."""
        attention = 4 * self._width("num_attention_heads") * length * (length + 1) // 2
        return (self._layers - 1) * (2 * self._layer_weights * length + attention)

    def batch_tokens(self, memory: int) -> int:
        """How many tokens a padded batch may have. Each has its cache, and a few rows of the MLP's width."""
        token = self.token_bytes + 4 * int(self.config["intermediate_size"]) * NUMBER_BYTES
        return int((memory - self.stored_bytes) * BATCH_SHARE / token)

    def floor_seconds(self, peaks: Peaks, divisor: int) -> float:
        return sum(
            shape.rows // divisor * self.prefill_flops(shape.prompt_tokens) / peaks.flops
            + shape.tokens_to_generate * self.decode_bytes(0, 0) / peaks.bytes_per_second
            for shape in workloads.SHAPES.values()
        )

    @property
    def _layers(self) -> int:
        return int(self.config["num_hidden_layers"])

    @property
    def _layer_weights(self) -> int:
        attention = 2 * self._width("num_attention_heads") + 2 * self._width("num_key_value_heads")
        return int(self.config["hidden_size"] * (attention + 3 * self.config["intermediate_size"]))

    @property
    def _table_weights(self) -> int:
        return int(self.config["vocab_size"] * self.config["hidden_size"])

    def _width(self, heads: str) -> int:
        return int(self.config[heads] * self.config["head_dim"])


def choose(memory: int, disk: int, peaks: Peaks) -> tuple[str, int]:
    """The largest model that fits and is quick enough, and the least number to divide the workloads' rows by."""
    *_, smallest = MODELS
    fitting = [name for name in MODELS if Model(MODELS[name]).stored_bytes <= min(memory * WEIGHT_SHARE, disk / 2)]
    choices = [(name, divisor) for name in fitting or [smallest] for divisor in DIVISORS]
    choices += [(smallest, divisor) for divisor in LAST_DIVISORS]
    quick = (choice for choice in choices if Model(MODELS[choice[0]]).floor_seconds(peaks, choice[1]) <= FLOOR_SECONDS)
    return next(quick, choices[-1])
