"""Saves a checkpoint in each of auto-round's formats, beside the weights that it rounded to. Takes the two folders."""

import os
import sys
from pathlib import Path

from auto_round import AutoRound
from transformers import AutoTokenizer

from tests.support.checkpoints import reference_model

EXPORTS = [
    ("auto_gptq", {"bits": 3}),
    ("auto_gptq", {"layer_config": {"model.layers.0.mlp.down_proj": {"bits": 8, "group_size": 64}}}),
    ("auto_awq", {"sym": False}),
    ("auto_round", {"layer_config": {"k_proj": {"bits": 8, "group_size": 64}, "o_proj": {"bits": 16}}}),
    ("auto_round", {"bits": 2, "sym": False}),
]


def main(source, output):
    os.chdir(source)  # it makes a folder where it runs
    tokenizer, rounding = AutoTokenizer.from_pretrained(source), {"iters": 0, "disable_opt_rtn": True, "amp": False}
    for index, (layout, settings) in enumerate(EXPORTS):
        tool = AutoRound(reference_model(source), tokenizer, device_map="cpu", group_size=32, **rounding, **settings)
        rounded, plain = tool.quantize()[0], reference_model(source)
        plain.load_state_dict(rounded.state_dict())
        plain.save_pretrained(output / str(index) / "dequantised")
        tool.save_quantized(str(output / str(index) / "quantised"), format=layout)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
