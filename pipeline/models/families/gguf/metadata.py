"""The settings in a GGUF file's metadata. Each is checked as it is read, and one that nothing reads is refused."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from pipeline.errors import Refusal

T = TypeVar("T")
ORIGINAL = "Use the model's safetensors checkpoint."
# These repeat what the tensors' shapes say, or concern only training, media or layers that the model does not have.
WITHOUT_EFFECT = (
    "vocab_size",
    "feed_forward_length",
    "tensor_data_layout",
    "use_parallel_residual",  # which older converters set to true for models that have none
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.dimension_sections",
    "n_deepstack_layers",
    "deepstack_mapping",
    "ssm.",
    "vision.",
    "mm.",
)
ROTATED_WEIGHTS = "hadamard."  # in the keys of a file whose matrices expect transformed inputs


class Metadata:
    """A file's metadata, by keys without the architecture's prefix. A key with no default is required."""

    def __init__(self, values: Mapping[str, Any], architecture: str) -> None:
        self._values, self._prefix, self._read = values, f"{architecture}.", set[str]()

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def count(self, key: str, default: int | None = None) -> int:
        """Zero counts as missing. A list gives a count for each layer, which must be the same where it is not zero."""
        value = self._get(key, 0, lambda value: all(map(_is_count, _listed(value))))
        counts = set(_listed(value)) - {0}
        if len(counts) > 1 or (not counts and default is None):
            raise self.refusal(key)
        return int(counts.pop() if counts else default or 0)

    def counts(self, key: str, layers: int) -> list[int]:
        """A count for each layer. A list may go on to the layers that predict further tokens."""
        value = self._get(key, None, lambda value: all(map(_is_count, _listed(value))))
        if isinstance(value, list) and len(value) < layers:
            raise self.refusal(key)
        return value[:layers] if isinstance(value, list) else [value] * layers

    def number(self, key: str, default: float | None = None) -> float:
        """Zero counts as missing if there is a default."""
        value = self._get(key, default, lambda value: isinstance(value, int | float) and 0 <= value < math.inf)
        return float(value or default or 0)

    def flag(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, lambda value: isinstance(value, bool)))

    def choice(self, key: str, choices: Mapping[Any, T], default: Any) -> T:
        return choices[self._get(key, default, lambda value: value in list(choices))]

    def expect(self, key: str, expected: Any) -> None:
        """Refuse any other value, since the family has no setting for it."""
        self._get(key, expected, lambda value: value == expected)

    def pattern(self, key: str, layers: int, period: int) -> list[bool]:
        """A flag for each layer, from a list of them, or else false for the last layer of each period."""
        if isinstance(self._values.get(self._prefix + key), list):
            return list(map(bool, self.counts(key, layers)))
        period = self.count(key, period)
        return [(index + 1) % period != 0 for index in range(layers)]

    def one_of(self, key: str, values: Sequence[int]) -> int:
        """The one value that some of a key's layers share."""
        if len(set(values)) != 1 or not values[0]:
            raise self.refusal(key)
        return values[0]

    def token(self, role: str) -> Any:
        return self._values.get(f"tokenizer.ggml.{role}_token_id")

    def refusal(self, key: str) -> Refusal:
        return self._refusal(self._prefix + key)

    def check_all_read(self) -> None:
        """A key that is zero or false turns its feature off, so it need not be read."""
        for key, value in self._values.items():
            is_setting = key.startswith(self._prefix) and not key.removeprefix(self._prefix).startswith(WITHOUT_EFFECT)
            if (is_setting or ROTATED_WEIGHTS in key) and key not in self._read and any(_listed(value)):
                raise self._refusal(key)

    def _get(self, key: str, default: Any, is_valid: Callable[[Any], bool]) -> Any:
        self._read.add(self._prefix + key)
        value = self._values.get(self._prefix + key, default)
        if value is None or not is_valid(value):
            raise self.refusal(key)
        return value

    def _refusal(self, key: str) -> Refusal:
        if key not in self._values:
            return Refusal(f"The GGUF file has no {key}, which its architecture needs. Convert the model again.")
        return Refusal(f"The GGUF file sets {key} to {self._values[key]!s:.80}, which is not supported. {ORIGINAL}")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _is_count(value: Any) -> bool:
    return isinstance(value, int) and value >= 0
