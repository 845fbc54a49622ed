"""Reads a LoRA adapter as PEFT saves it, and checks that it fits the model."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from pipeline.errors import BrokenRun, RowError, first_line
from pipeline.models.architecture import Architecture

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MAX_BYTES = 4 * 2**30
# PEFT's variants that are more than two matrices beside an unchanged base.
VARIANTS = ("use_dora", "use_qalora", "alora_invocation_tokens", "layer_replication", "arrow_config", "fan_in_fan_out")
REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
# Its groups are the module, and the part of that within the decoder, wherever the model keeps its decoder.
_NAME = re.compile(r"base_model\.model\.((?:\w+\.)*?(layers\.\d+\.[\w.]+|\w+))\.lora_[AB]\.weight")
_LAYER = re.compile(r"layers\.\d+")

Factors = dict[str, tuple[Tensor, Tensor]]  # by the projection's name: down, and up with its scale


@dataclass(frozen=True)
class Adapter:
    folder: Path
    digest: str  # of its content

    @classmethod
    def open(cls, folder: Path, architecture: Architecture) -> "Adapter":
        """Check an adapter and hash it. Raises `RowError` if it cannot be applied to this model."""
        digest, _ = _read(folder, architecture)
        return cls(folder, digest)

    def factors(self, architecture: Architecture) -> Factors:
        try:
            digest, factors = _read(self.folder, architecture)
        except RowError:
            digest, factors = None, {}
        if digest != self.digest:
            raise BrokenRun(f"The adapter {self.folder} changed while the job was using it.")
        return factors

    def mixed_into(self, key: int) -> int:
        """Mix the adapter into the cache key of a prompt's first position. It is negative, so no token equals it."""
        return ~int.from_bytes(hashlib.sha256(f"{self.digest}/{key}".encode()).digest())


def _read(folder: Path, architecture: Architecture) -> tuple[str, Factors]:
    try:
        if not folder.exists():
            fix = "fetch an adapter of the hub with `hf download ID --local-dir DIR`"
            raise ValueError(f"it has no {CONFIG}, as there is no such folder; {fix}")
        for name in (CONFIG, WEIGHTS):
            if not (folder / name).is_file():
                raise ValueError(f"it has no {name}")
            if (folder / name).stat().st_size > MAX_BYTES:
                raise ValueError(f"{name} is past the limit of {MAX_BYTES // 2**30} GiB")
        text, content = (folder / CONFIG).read_bytes(), (folder / WEIGHTS).read_bytes()
        factors = _factors(dict(json.loads(text)), safetensors.torch.load(content), architecture)
    except (OSError, ValueError, TypeError, KeyError, AttributeError, re.error, SafetensorError) as error:
        raise RowError(f"cannot use the adapter {folder}: {first_line(error)}") from None
    return hashlib.sha256(hashlib.sha256(text).digest() + hashlib.sha256(content).digest()).hexdigest(), factors


def _factors(config: Mapping[str, Any], tensors: Mapping[str, Tensor], architecture: Architecture) -> Factors:
    if config.get("peft_type") != "LORA":
        raise ValueError(f"it is of the type {config.get('peft_type')}, and only LORA is supported")
    if variant := next(filter(config.get, VARIANTS), None):
        raise ValueError(f"{variant} is not supported; merge it into the model with PEFT")
    if str(config.get("init_lora_weights")).lower().startswith(REWRITES_BASE):
        raise ValueError("its initialisation changes the base model; convert it to a plain LoRA with PEFT")

    factors, shapes = {}, architecture.projection_shapes
    in_any_layer = {_LAYER.sub("", projection) for projection in shapes}
    for name in tensors:
        match = _NAME.fullmatch(name)
        module, projection = (match[1], f"model.{match[2]}") if match else ("", "")
        if _LAYER.sub("", projection) not in in_any_layer or re.search("vision|visual|audio|encoder", name):
            allowed = "this decoder's attention, recurrent layers and plain MLPs"
            raise ValueError(f"it changes {name}, and only the projections of {allowed} may be changed")
        if not _is_target(module, config.get("target_modules")):
            raise ValueError(f"it has weights for {module}, which its target_modules leave out")
        down, up = (tensors.get(f"base_model.model.{module}.lora_{letter}.weight") for letter in "AB")
        outputs, inputs = shapes.get(projection, (0, 0))
        rank = len(down) if down is not None else 0
        if down is None or up is None or not rank or (down.shape, up.shape) != ((rank, inputs), (outputs, rank)):
            raise ValueError(f"{module} does not fit this model")
        patterns = (config.get("alpha_pattern") or {}).items()
        alphas = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(alphas, config["lora_alpha"])
        scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
        factors[projection] = down.float(), up.float() * scale
    if not factors:
        raise ValueError("it has no weights")
    return factors


def _is_target(module: str, targets: str | list[str] | None) -> bool:
    if isinstance(targets, str):
        return targets == "all-linear" or bool(re.fullmatch(targets, module))
    return not targets or any(f".{module}".endswith(f".{target}") for target in targets)
