"""What the two OpenVINO scripts share: the variants that are timed, and the export of a model."""

import subprocess
import sys
from pathlib import Path

# Each has the format of its weights, and its properties. Left to itself, OpenVINO multiplies in bfloat16 where it can.
VARIANTS = {
    "float32": ("fp16", {"KV_CACHE_PRECISION": "f16", "INFERENCE_PRECISION_HINT": "f32"}),
    "default": ("fp16", {"KV_CACHE_PRECISION": "f16"}),
    "int8": ("int8", {}),
}


def exported(model: str, weights: str, scratch: str, task: str, file: str) -> Path:
    """The folder of the model in OpenVINO's form. It is exported unless it has this `file`."""
    folder = Path(scratch, f"openvino-{weights}-{model.replace('/', '-')}")
    if not (folder / file).exists():
        exporter = [sys.executable, "-m", "optimum.commands.optimum_cli", "export", "openvino", "--model", model]
        options = ["--task", task, "--weight-format", weights]
        subprocess.run([*exporter, *options, str(folder)], check=True, stdout=sys.stderr)
    return folder
