"""A model's files, from a folder or the Hugging Face hub. Weights are fetched only when asked for."""

import json
import os
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import CONFIG_MAPPING, AutoConfig, is_torchvision_available

from pipeline.core.options import MediaOptions, ModelOptions
from pipeline.errors import NotBuiltIn, Refusal, first_line
from pipeline.models import families
from pipeline.models.architecture import Architecture
from pipeline.models.fallback import fallback_architecture
from pipeline.models.families.media import MediaFamily, Transcription
from pipeline.models.families.tokenizer import load_tokenizer
from pipeline.models.loading import heads, hub
from pipeline.models.loading.file_versions import FileVersions
from pipeline.models.loading.prefixes import decoder_renames
from pipeline.models.loading.quantised import quantisation_of
from pipeline.models.loading.safetensors_files import SafetensorsFiles
from pipeline.models.loading.weights import Weights

DEFAULT_MEDIA = MediaOptions()
OPTIONS_OF_KINDS = {"image": ["max_pixels", "max_frames"], "video": ["max_seconds"], "audio": ["max_seconds"]}
DESCRIPTION_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    "*processor_config.json",
    "model.safetensors.index.json",
]
CODE_FILES = ["*.py"]
NEEDS_TORCHVISION = "its processor needs torchvision, which comes with `pip install 'prefold[vision]'`"


class Checkpoint:
    """A model's config, tokenizer and architecture, and its `media` family if we can run its media.

    A multimodal model whose media we cannot run still runs on text, and its `media_fault` says why.
    """

    def __init__(self, options: ModelOptions, media: MediaOptions = DEFAULT_MEDIA, option: str = "model") -> None:
        """`option` is the one that named the model, for messages."""
        if not options.path:
            raise Refusal("No model is named. Give model=NAME, a hub id or a folder.")
        self.name, self._option = options.path, option
        self.folder = Path(os.path.expanduser(options.path))  # noqa: PTH111 (Path's raises for an unknown user)
        self.trusts_code = options.trust_remote_code
        patterns = DESCRIPTION_FILES + CODE_FILES if self.trusts_code else DESCRIPTION_FILES
        self._on_hub = not self.folder.is_dir()
        if self._on_hub:
            with disable_progress_bars():
                self.folder = hub.download(self.name, patterns, options.revision, option)
        elif options.revision:
            raise Refusal(f"model.revision applies to hub models, and {self.name} is a folder.")

        if not (self.folder / "config.json").is_file():
            raise Refusal(f"{self.name} has no config.json, so it is not a transformers checkpoint.")
        descriptions = sorted(file for pattern in patterns for file in self.folder.glob(pattern) if file.is_file())
        versions = FileVersions(descriptions)
        self._read_descriptions(descriptions)
        model_type = self._json("config.json").get("model_type")
        runs_own_config = self.trusts_code and model_type not in (*families.TEXT_FAMILIES, *families.MEDIA_FAMILIES)
        self._check_known(model_type)
        try:
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=runs_own_config)
            self.tokenizer = load_tokenizer(self.folder, self.config, self.trusts_code)
        except Exception as error:  # transformers and tokenizers raise every kind, the bare one included
            raise Refusal(f"Cannot load the config and tokenizer of {self.name}: {first_line(error)}") from None
        self.architecture, tokenizer = self._read_architecture(), self.tokenizer
        self.quantisation = quantisation_of(self.config, self.architecture)
        self.is_quantised = self.quantisation is not None
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise Refusal(f"{self.name} has no usable tokenizer. Save a tokenizer.json beside its config.json.")
        self.is_multimodal = families.is_multimodal(self.config)
        self.has_released_media = model_type in families.RELEASED_MEDIA_TYPES
        self.media, self.media_fault = self._open_media(media) if self.is_multimodal else (None, None)
        self._check_media_options(media)
        versions.check(descriptions)

    @property
    def transcription(self) -> Transcription | None:
        """How to prompt the model, if it only transcribes audio."""
        return self.media.transcription if self.media else None

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a sequence. The three files that name them often disagree, so all of them count."""
        config = self._json("config.json")
        sources = [config.get("eos_token_id"), self._json("generation_config.json").get("eos_token_id")]
        if sources == [None, None] and not self.has_released_media:
            sources = [(config.get("text_config") or {}).get("eos_token_id")]
        sources.append(self.tokenizer.eos_token_id)
        tokens = (token for source in sources for token in (source if isinstance(source, list) else [source]))
        return frozenset(token for token in tokens if token is not None)

    @cached_property
    def weights(self) -> Weights:
        shards = self._json("model.safetensors.index.json").get("weight_map", {}).values()
        names = sorted(set(shards)) or ["model.safetensors"]
        if self._on_hub and not all((self.folder / name).is_file() for name in names):
            hub.download(self.name, names, self.folder.name, self._option)  # a snapshot is named for its commit
        for name in names:
            if not (self.folder / name).is_file():
                raise Refusal(f"{self.name} has no {name}. Only safetensors are read, since a pickle can run code.")
        return self._open_weights([self.folder / name for name in names])

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content of every file that shapes answers."""
        digest = self._descriptions_digest.copy()
        for file in filter(Path.is_file, self.weights.files):
            with file.open("rb") as stream:
                while block := stream.read(2**20):
                    digest.update(block)
        self.weights.check_unchanged()
        return digest.hexdigest()

    @cached_property
    def head_fault(self) -> str | None:
        """Why it has no next-token logits, or None if it has. This fetches the weights."""
        fault = heads.fault_in_config(self.name, self.config)
        return fault or heads.fault_in_weights(self.name, self.config, self.architecture, self.weights)

    def use_weights(self, files: list[Path]) -> None:
        self.weights = self._open_weights(files)
        vars(self).pop("fingerprint", None)

    def _open_weights(self, files: list[Path]) -> Weights:
        """The weights, with the decoder's under `model.` and `lm_head.`, wherever the checkpoint keeps them."""
        source, renames = SafetensorsFiles(files, self.quantisation), self.media.renames if self.media else {}
        weights = Weights(source, renames)
        if self.architecture.is_fallback or "model.embed_tokens.weight" in weights:
            return weights
        found = decoder_renames(weights.shapes, self.architecture)
        return Weights(source, found | dict(renames) | {"model.": "encoder."}) if found else weights

    def _read_descriptions(self, files: list[Path]) -> None:
        """Read and hash the small files together, so that the hash is of what was loaded even if they change later."""
        self._descriptions_digest = xxhash.xxh3_128()
        self._descriptions: dict[str, bytes] = {}
        for file in files:
            try:
                content = file.read_bytes()
            except OSError as error:
                raise Refusal(f"Cannot read {file}: {error}") from None
            self._descriptions_digest.update(content)
            if file.name != "tokenizer.json":  # large, and read only by transformers
                self._descriptions[file.name] = content

    def _check_known(self, model_type: Any) -> None:
        has_code = bool(self._json("config.json").get("auto_map"))
        if str(model_type) not in CONFIG_MAPPING and not (has_code and self.trusts_code):
            mend = "It brings code of its own. If you trust that, add model.trust_remote_code=true."
            raise Refusal(
                f"{self.name} is a {model_type} model, which transformers does not know. "
                + (mend if has_code else "Try a newer transformers.")
            )

    def _read_architecture(self) -> Architecture:
        try:
            return families.built_in_architecture(self.config) or fallback_architecture(self.config)
        except (Refusal, MemoryError):
            raise
        except Exception as error:  # each config raises its own kinds
            raise Refusal(f"Cannot read the config of {self.name}: {first_line(error)}") from None

    def _open_media(self, options: MediaOptions) -> tuple[MediaFamily | None, str | None]:
        """The family, or else why there is none."""
        processor, generation = self._json("processor_config.json"), self._json("generation_config.json")
        family, media, fault = families.media_family(self.config, self.architecture), None, None
        try:
            media = family(self.folder, self.config, self.tokenizer, processor, generation, options)
        except NotBuiltIn as error:
            fault = str(error)
        except (Refusal, MemoryError):
            raise
        except Exception as error:  # each processor raises its own kinds
            if family.own_decoder:
                raise Refusal(f"Cannot load the processor of {self.name}: {first_line(error)}") from None
            lacks_torchvision = "torchvision" in str(error).lower() and not is_torchvision_available()
            fault = NEEDS_TORCHVISION if lacks_torchvision else f"its processor fails ({first_line(error)})"
        # The processor's template is the one that knows media.
        template = (media and media.chat_template) or self._json("chat_template.json").get("chat_template")
        self.tokenizer.chat_template = template or self.tokenizer.chat_template
        return media, fault

    def _check_media_options(self, options: MediaOptions) -> None:
        applying = {"enabled"}
        if self.media:
            kinds = self.media.accepted_media.kinds
            applying |= {"allow_remote", "max_size", "cache_size", *self.media.extra_options}
            applying |= {name for kind in kinds for name in OPTIONS_OF_KINDS[kind]}
        for name in (field.name for field in fields(options) if field.name not in applying):
            if getattr(options, name) != getattr(DEFAULT_MEDIA, name):
                reason = f", whose media cannot be run: {self.media_fault}" if self.media_fault else ""
                raise Refusal(f"media.{name} does not apply to {self.name}{reason}. Leave it out.")

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._descriptions.get(name, b"{}")))
        except (ValueError, TypeError) as error:
            raise Refusal(f"Cannot read {self.folder / name}: {error}") from None
