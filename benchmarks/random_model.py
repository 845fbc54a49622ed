"""Models with random weights, for when a real one is too slow."""

import json
import re
import tempfile
from argparse import ArgumentTypeError
from itertools import groupby
from pathlib import Path
from typing import Any

HEAD_SIZE = 64
DRAWN_NUMBERS = 16_777_259  # a prime, so that no row of a matrix repeats another


def random_llama(size: str, tokenizer_of: str, scratch: Path) -> Path:
    """The folder of a model of LAYERSxWIDTH, saved when it is first asked for."""
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", size)
    if not match or int(match[2]) % HEAD_SIZE:
        raise ArgumentTypeError(f"write random:LAYERSxWIDTH, with a width that is a multiple of {HEAD_SIZE}")
    folder = scratch / f"random-{size}"
    if not folder.exists():
        scratch.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=scratch))
        _save(unfinished, int(match[1]), int(match[2]), tokenizer_of)
        unfinished.rename(folder)
    return folder


def _save(folder: Path, layers: int, width: int, tokenizer_of: str) -> None:
    # Imported here, because they take seconds and most runs have no use for them.
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    heads = width // HEAD_SIZE
    config = AutoConfig.from_pretrained(
        tokenizer_of,
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=-(-heads * 8 // 3) * HEAD_SIZE,
        head_dim=HEAD_SIZE,
        num_attention_heads=heads,
        num_key_value_heads=next(heads // group for group in (4, 3, 2, 1) if heads % group == 0),
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer_of).save_pretrained(folder)


def tiny_smolvlm(like: str, folder: Path) -> Path:
    """One narrow layer in each tower. Tiles keep their size and their tokens, so a picture takes as much to hold."""
    import torch
    from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    config = AutoConfig.from_pretrained(like)
    tower = {"num_hidden_layers": 1, "hidden_size": HEAD_SIZE, "intermediate_size": HEAD_SIZE, "num_attention_heads": 1}
    config.vision_config.update(tower)
    config.text_config.update(tower | {"head_dim": HEAD_SIZE, "num_key_value_heads": 1})
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for part in (model, AutoTokenizer.from_pretrained(like), Idefics3ImageProcessorPil.from_pretrained(like)):
        part.save_pretrained(folder)
    return folder


def random_shaped(shape: dict[str, Any], tokenizer_of: str, folder: Path) -> Path:
    """A model in bfloat16 with these settings of its config and tied embeddings, saved when it is first asked for."""
    if not folder.exists():
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
        config = AutoConfig.for_model(**shape, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        torch.manual_seed(0)
        for part in (AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16), tokenizer):
            part.save_pretrained(unfinished)
        unfinished.rename(folder)
    return folder


def save_quickly(shape: dict[str, Any], folder: Path) -> Path:
    """A dense model in bfloat16, at the speed of the disk and with no download. Its tokenizer has only a few words.

    Drawing billions of numbers takes minutes, so each matrix is cut from one long draw, at a place of its own.
    """
    import numpy as np
    import torch
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    config = AutoConfig.for_model(**{"tie_word_embeddings": True} | shape, dtype="bfloat16")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    # mlx-lm looks for the base of RoPE where published configs have it.
    config.update({"architectures": [type(model).__name__], "rope_theta": config.rope_parameters["rope_theta"]})
    config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<end>": 0, "yes": 1, "no": 2}, unk_token="<end>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)

    torch.manual_seed(0)
    drawn = (torch.randn(DRAWN_NUMBERS) * config.initializer_range).bfloat16().view(torch.int16).numpy()

    def filled(like: torch.Tensor) -> torch.Tensor:
        if like.dim() == 1:  # a norm's
            return torch.ones(like.shape, dtype=torch.bfloat16)
        numbers = np.roll(drawn, int(torch.randint(DRAWN_NUMBERS, ())))[: like.numel()]
        return torch.from_numpy(np.resize(numbers, tuple(like.shape))).view(torch.bfloat16)

    layers = [dict(group) for _, group in groupby(model.named_parameters(), lambda named: named[0].split(".")[:3])]
    files: dict[str, str] = {}
    for number, layer in enumerate(layers, 1):
        file = f"model-{number:05}-of-{len(layers):05}.safetensors"
        save_file({name: filled(like) for name, like in layer.items()}, folder / file, {"format": "pt"})
        files |= dict.fromkeys(layer, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder
