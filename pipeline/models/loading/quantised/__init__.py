"""The quantised formats of safetensors checkpoints. Each is a small reader, and is imported only when used."""

import pkgutil
from collections.abc import Callable, Collection, Mapping
from itertools import product
from typing import Any, Protocol

from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.loading.sources import StoredTensor

# By `quant_method` in config.json. Each takes the settings found there, the whole config and the architecture.
METHODS = {
    "auto-round": "auto_round:auto_round",
    "awq": "awq:Awq",
    "compressed-tensors": "compressed_tensors:CompressedTensors",
    "fbgemm_fp8": "floats:Fp8",
    "fp8": "floats:Fp8",
    "gptq": "gptq:Gptq",
    "mlx": "mlx:Mlx",
    "modelopt": "floats:ModelOpt",
    "mxfp4": "floats:Mxfp4",
}
# Where older tools save their settings, with nothing in config.json.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}
# How the name of one of a quantised matrix's tensors ends, in each format.
PART_ENDINGS = (".qweight", ".weight_packed", ".weight_scale", ".weight_scale_inv", ".scales", "_proj_blocks")
Settings = dict[str, Any]


class Quantisation(Protocol):
    """A format with its settings. It can be pickled."""

    def decode(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        """The same weights, with the several tensors of each quantised matrix as one, named `MODULE.weight`."""


def says_quantised(config: Any) -> bool:
    return any(getattr(config, key, None) for key in ("quantization", "quantization_config"))


def may_be_quantised(config: Any, files: Collection[str]) -> bool:
    """Whether there are settings anywhere. Outside their usual place, they are often left over in a copy in floats."""
    return _in_config(config) is not None or any(name in files for name in SETTINGS_FILES)


def quantisation_of(
    config: Any, architecture: Architecture, read_json: Callable[[str], Settings]
) -> Quantisation | None:
    """The format that the checkpoint declares. Settings that cannot be read are refused."""
    method, settings = _in_config(config) or _in_own_file(read_json) or (None, {})
    if method is None:
        return None
    subject = f"This {config.model_type} model is already quantised ({method})"
    fix = "Use a GGUF file of it, or an unquantised copy with model.precision=int8 or int4."
    if method not in METHODS:
        raise Refusal(f"{subject}, and the methods that are read are {', '.join(METHODS)}. {fix}")
    if architecture.is_fallback:
        raise Refusal(f"{subject}, which needs a built-in family. Use an unquantised copy.")
    reader = pkgutil.resolve_name(f"{__name__}.{METHODS[method]}")
    try:
        quantisation: Quantisation = reader(settings, config, architecture)
    except Refusal:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:  # the settings may be any JSON
        fault = f"they lack {error}" if isinstance(error, KeyError) else error
        raise Refusal(f"{subject}, and its settings for that cannot be read: {fault}. {fix}") from None
    return quantisation


def check_unquantised(tensors: Mapping[str, StoredTensor]) -> None:
    """Refuse quantised tensors in a checkpoint whose config.json does not declare them.

    A module in floats may have a parameter with the name of a quantised one's scales, so its weight decides.
    """
    for name, tensor in tensors.items():
        if name.endswith(PART_ENDINGS) and not tensors.get(f"{name.rpartition('.')[0]}.weight", tensor).is_float:
            raise Refusal(
                f"The checkpoint has quantised weights, such as {name}, and its config.json does not say so. "
                "Use the config.json that was published with them."
            )


def _in_config(config: Any) -> tuple[str, Settings] | None:
    if settings := getattr(config, "quantization", None):  # mlx-lm's own key
        return "mlx", settings
    for part, key in product((config, config.get_text_config()), ("quantization_config", "compression_config")):
        if settings := getattr(part, key, None):
            return _method(settings, "compressed-tensors" if key == "compression_config" else "unnamed"), settings
    return None


def _in_own_file(read_json: Callable[[str], Settings]) -> tuple[str, Settings] | None:
    for name, method in SETTINGS_FILES.items():
        if settings := read_json(name):
            return _method(settings, method), settings
    return None


def _method(settings: Any, default: str) -> str:
    """The quantisation method. Older versions of some tools do not name it."""
    if not isinstance(settings, dict):
        return default
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    return "modelopt" if "quant_algo" in settings else str(settings.get("quant_method") or default).lower()
