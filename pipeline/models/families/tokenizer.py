"""Loads a checkpoint's tokenizer, with the settings that some families' published files need."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer


def load_tokenizer(folder: Path, config: Any, trusts_code: bool = False) -> Any:
    # Where mistral-common is installed, transformers would prefer a tekken.json to the tokenizer.json that we need.
    settings = {"mistral_format": False}
    # Mistral Small 3's file splits words wrongly. Other makers use the same wrapper with tokenizers of their own.
    if config.model_type == "mistral3" and config.text_config.model_type == "mistral":
        settings["fix_mistral_regex"] = True
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code, **settings)
