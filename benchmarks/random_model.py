"""Models with random weights, for when a real one is too slow."""

import json
import re
import tempfile
from argparse import ArgumentTypeError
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


def save_quickly(shape: dict[str, Any], folder: Path, extra: dict[str, Any] | None = None) -> Path:
    """A dense model in bfloat16, at the speed of the disk and with no download. Its tokenizer has only a few words.

    It also gets weights with the names and shapes of the `extra` tensors.
    """
    import torch
    from tokenizers import Tokenizer, models
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    settings: dict[str, Any] = {"tie_word_embeddings": True, "dtype": "bfloat16", **shape}
    config = AutoConfig.for_model(**settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    # mlx-lm looks for the base of RoPE where published configs have it.
    config.update({"architectures": [type(model).__name__], "rope_theta": config.rope_parameters["rope_theta"]})
    config.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<end>": 0, "yes": 1, "no": 2}, unk_token="<end>"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)
    parameters = dict(model.named_parameters()) | (extra or {})
    write_weights(parameters, config.initializer_range, folder / "model.safetensors")
    return folder


def write_weights(parameters: dict[str, Any], deviation: float, file: Path) -> None:
    """Drawing billions of numbers takes minutes, so each matrix is cut from one long draw, at a place of its own.

    The safetensors library would need every tensor in memory, and making those takes longer than writing them.
    """
    import torch

    torch.manual_seed(0)
    drawn = (torch.randn(DRAWN_NUMBERS) * deviation).bfloat16()
    entries, end = {}, 0
    for name, like in parameters.items():
        entries[name] = {"dtype": "BF16", "shape": like.shape, "data_offsets": [end, end := end + 2 * like.numel()]}
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
    header += b" " * (-len(header) % 8)
    with file.open("wb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for like in parameters.values():
            is_norm, left = like.dim() == 1, like.numel()
            piece = drawn.new_ones(left) if is_norm else drawn[int(torch.randint(DRAWN_NUMBERS, ())) :]
            while left:
                left -= stream.write(piece[:left].view(torch.uint8).numpy().data) // 2
                piece = drawn
