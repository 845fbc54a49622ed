from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from pipeline.errors import Refusal

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class Weights:
    """Named tensors in safetensors files.

    Each tensor maps its file anew, so the pages that it touched leave memory with it.
    """

    def __init__(self, files: list[Path]) -> None:
        self.files = files
        self._file_of: dict[str, Path] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    self._file_of.update(dict.fromkeys(tensors.keys(), file))
            except (SafetensorError, OSError) as error:
                raise Refusal(f"Cannot read {file}: {error}. Copy or download it again.") from None

    def __contains__(self, name: str) -> bool:
        return name in self._file_of

    def get(self, name: str, *shape: int) -> torch.Tensor:
        if name not in self:
            raise Refusal(f"The checkpoint has no weight {name}, which its config.json calls for.")
        with safe_open(self._file_of[name], "pt") as tensors:
            tensor: torch.Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise Refusal(f"The weight {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        if tensor.dtype not in FLOAT_TYPES:
            raise Refusal(f"The weight {name} is {tensor.dtype}. Use a float32, float16 or bfloat16 checkpoint.")
        return tensor
