"""Finds where a checkpoint keeps its decoder. Models differ in that, and so do versions of transformers."""

from collections.abc import Mapping

from pipeline.models.architecture import Architecture

TABLE, HEAD, FIRST_NORM = "embed_tokens.weight", "lm_head.weight", ".0.input_layernorm.weight"


def decoder_renames(shapes: Mapping[str, tuple[int, ...]], architecture: Architecture) -> dict[str, str]:
    """Renames that bring the decoder's weights to `model.` and `lm_head.`. Empty if it is not found under a prefix."""
    if TABLE in shapes:  # a bare decoder, as embedding models are saved
        return {"lm_head.": "lm_head.", "score.": "score.", "": "model."}
    shape = architecture.vocabulary_size, architecture.hidden_size
    names = sorted((name for name in shapes if shapes[name] == shape), key=len)
    table, head = (next((name for name in names if name.endswith(f".{end}")), None) for end in (TABLE, HEAD))
    if not table:
        return {}
    renames = {head.removesuffix("weight"): "lm_head."} if head else {}
    prefix = table.removesuffix(TABLE)
    # When transformers saves a model, it may give the decoder's list of layers the name of the encoder's.
    norms = (name for name in shapes if name.startswith(prefix) and name.endswith(FIRST_NORM))
    if first := min(norms, key=len, default=None):
        renames[first.removesuffix(FIRST_NORM) + "."] = "model.layers."
    return renames | {prefix: "model."}
