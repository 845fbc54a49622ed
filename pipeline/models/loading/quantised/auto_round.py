"""auto-round's own format, which is GPTQ's or AWQ's tensors under other settings."""

from typing import Any

from pipeline.models.architecture import Architecture
from pipeline.models.loading.quantised.awq import Awq
from pipeline.models.loading.quantised.gptq import Gptq
from pipeline.models.loading.quantised.modules import ModuleReader, unsupported

PACKINGS = {
    "auto_round": (Gptq, "gptq_v2"),
    "auto_round:gptqmodel": (Gptq, "gptq_v2"),
    "auto_round:auto_gptq": (Gptq, "gptq"),
    "auto_round:gptq": (Gptq, "gptq"),
    "auto_round:auto_awq": (Awq, "gemm"),
    "auto_round:awq": (Awq, "gemm"),
}


def auto_round(settings: dict[str, Any], config: Any, architecture: Architecture) -> ModuleReader:
    packing = settings.get("packing_format") or settings.get("backend") or "auto"
    packing = "auto_round:auto_gptq" if packing == "auto" else packing
    if packing not in PACKINGS:
        raise unsupported(f"is auto-round's, packed as {packing}")
    if (kind := settings.get("data_type") or "int") not in ("int", "int_sym", "int_asym"):
        raise unsupported(f"is auto-round's, with weights of the type {kind}")
    reader, layout = PACKINGS[packing]
    own = {"checkpoint_format": layout, "dynamic": settings.get("extra_config"), "zero_point": not settings.get("sym")}
    return reader(settings | own, config, architecture)
