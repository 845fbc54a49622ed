"""The quantised formats of safetensors checkpoints. Each is a small reader, and is imported only when used."""

import pkgutil
from collections.abc import Mapping
from typing import Any, Protocol

from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.loading.sources import StoredTensor

# By `quant_method` in config.json. Each takes the settings found there, the whole config and the architecture.
METHODS = {
    "mlx": "mlx:Mlx",
}


class Quantisation(Protocol):
    """A format with its settings. It can be pickled."""

    def decode(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The same weights, with the several tensors of each quantised matrix as one, named `MODULE.weight`."""


def quantisation_of(config: Any, architecture: Architecture) -> Quantisation | None:
    """The format that config.json declares. What cannot be read is refused here, before any weight is fetched."""
    if settings := getattr(config, "quantization", None):  # mlx-lm's own key
        method = "mlx"
    elif settings := getattr(config, "quantization_config", None):
        method = settings.get("quant_method")
    else:
        return None
    mend = "Use an unquantised copy, such as a BF16 conversion, with model.precision=int8 or int4."
    if method not in METHODS:
        known = ", ".join(METHODS)
        raise Refusal(f"This checkpoint is quantised by {method}, and the methods that are read are {known}. {mend}")
    if architecture.is_fallback:
        raise Refusal(f"This {config.model_type} model is quantised ({method}), which needs a built-in family. {mend}")
    quantisation: Quantisation = pkgutil.resolve_name(f"{__name__}.{METHODS[method]}")(settings, config, architecture)
    return quantisation


def check_unquantised(tensors: Mapping[str, StoredTensor]) -> None:
    if any(name.endswith(".scales") for name in tensors):
        raise Refusal("The checkpoint has quantised weights, and its config.json does not say so.")
