"""Finds where a multimodal checkpoint keeps its decoder. Models differ in that, and so do versions of transformers."""

from collections.abc import Mapping

from pipeline.models.architecture import Architecture

TABLE, HEAD = "embed_tokens.weight", "lm_head.weight"


def decoder_renames(shapes: Mapping[str, tuple[int, ...]], architecture: Architecture) -> dict[str, str]:
    """Renames that bring the decoder's weights to `model.` and `lm_head.`. Empty if it is not found under a prefix."""
    shape = architecture.vocabulary_size, architecture.hidden_size
    names = sorted((name for name in shapes if shapes[name] == shape), key=len)
    table, head = (next((name for name in names if name.endswith(f".{end}")), None) for end in (TABLE, HEAD))
    if not table:
        return {}
    renames = {head.removesuffix("weight"): "lm_head."} if head else {}
    prefix = table.removesuffix(TABLE)
    return renames | {f"{prefix}blocks.": "model.layers.", prefix: "model."}
