"""A checkpoint as transformers saves it, in a folder or on the Hugging Face hub."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
import xxhash
from huggingface_hub.utils.tqdm import disable_progress_bars
from transformers import CONFIG_MAPPING, AutoConfig, is_torchvision_available

from pipeline.core.options import MediaOptions, ModelOptions
from pipeline.errors import NotBuiltIn, Refusal, first_line, first_line_and_cause
from pipeline.models import families
from pipeline.models.families.eagle import is_eagle
from pipeline.models.families.encoders import VOCABULARY_FILES, is_built_in_encoder
from pipeline.models.families.media import MediaFamily
from pipeline.models.families.mlx_layouts import MlxLayouts
from pipeline.models.families.tokenizer import load_tokenizer
from pipeline.models.loading import hub
from pipeline.models.loading.file_versions import FileVersions
from pipeline.models.loading.gguf.names import check_not_only_gguf, files_in
from pipeline.models.loading.model_files import read_architecture
from pipeline.models.loading.quantised import (
    PART_ENDINGS,
    SETTINGS_FILES,
    Quantisation,
    may_be_quantised,
    quantisation_of,
    says_quantised,
)
from pipeline.models.loading.quantised.modules import ModuleReader
from pipeline.models.loading.safetensors_files import SafetensorsFiles, whole_models
from pipeline.models.loading.sources import WeightSource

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
    *SETTINGS_FILES,
]
CODE_FILES = ["*.py"]
NO_VISION_ENCODER = "it has no vision encoder. mlx-lm leaves that out of a conversion, and mlx-vlm keeps it"
NEEDS_TORCHVISION = "its processor needs torchvision, which comes with `pip install 'prefold[vision]'`"
UNKNOWN_TYPE = (
    f"which transformers {transformers.__version__} does not know. "
    "A later release may: run `pip install --upgrade transformers`."
)


class TransformersFolder:
    def __init__(self, name: str, options: ModelOptions, option: str) -> None:
        self._name, self._option = name, option
        self.folder = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
        trusts_code = options.trust_remote_code
        self._patterns = patterns = DESCRIPTION_FILES + CODE_FILES if trusts_code else DESCRIPTION_FILES
        self._on_hub = not os.path.isdir(self.folder)  # noqa: PTH112 (Path's raises for a name that is too long)
        if self._on_hub:
            with disable_progress_bars():
                self.folder = hub.download(name, patterns, options.revision, option)
        elif options.revision:
            raise Refusal(f"model.revision applies to hub models, and {name} is a folder.")
        check_not_only_gguf(
            name, hub.listed_files(name, self.folder) if self._on_hub else files_in(self.folder), option
        )

        if not (self.folder / "config.json").is_file():
            raise Refusal(f"{name} has no config.json, so it is not a transformers checkpoint.")
        self._add_vocabulary_files()
        self._described_by = self._find_descriptions()
        self._versions = FileVersions(self._described_by)
        self._further: dict[str, FileVersions] = {}  # of the files that were asked for later
        self._read_descriptions(self._described_by)
        if is_eagle(self._json("config.json")):
            raise Refusal(
                f"{option}={name} is an EAGLE-3 head, not a whole model. "
                f"Use speculation=eagle speculation.model={name}, with the model that it was trained for."
            )
        model_type = self._json("config.json").get("model_type")
        runs_own_config = trusts_code and model_type not in (*families.TEXT_FAMILIES, *families.MEDIA_FAMILIES)
        self._check_known(model_type, trusts_code)
        try:
            self.config = AutoConfig.from_pretrained(self.folder, trust_remote_code=runs_own_config)
            self.tokenizer = tokenizer = load_tokenizer(self.folder, self.config, trusts_code)
        except Exception as error:  # transformers and tokenizers raise every kind, the bare one included
            self._check_parts_known(error)
            raise Refusal(f"Cannot load the config and tokenizer of {name}: {first_line_and_cause(error)}") from None
        self.architecture = read_architecture(name, self.config)
        if says_quantised(self.config) or "model.safetensors.index.json" in self._descriptions:
            _ = self._quantisation  # refuses what cannot be read, and needs no weight to tell
        if not hasattr(tokenizer, "backend_tokenizer") or len(tokenizer) <= len(tokenizer.all_special_ids):
            raise Refusal(f"{name} has no usable tokenizer. Save a tokenizer.json beside its config.json.")
        self._versions.check(self._described_by)

    @property
    def is_quantised(self) -> bool:
        return self._quantisation is not None

    @property
    def digest(self) -> xxhash.xxh3_128:
        """A hash of the small files. Quantisation settings count only if the weights are quantised."""
        digest = self._digest.copy()
        for name in SETTINGS_FILES if self.is_quantised and not says_quantised(self.config) else ():
            digest.update(self._descriptions.get(name, b""))
        return digest

    @property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a sequence. The three files that name them often disagree, so all count."""
        config = self._json("config.json")
        sources = [config.get("eos_token_id"), self._json("generation_config.json").get("eos_token_id")]
        if sources == [None, None] and config.get("model_type") not in families.RELEASED_MEDIA_TYPES:
            sources = [(config.get("text_config") or {}).get("eos_token_id")]
        sources.append(self.tokenizer.eos_token_id)
        tokens = (token for source in sources for token in (source if isinstance(source, list) else [source]))
        return frozenset(token for token in tokens if token is not None)

    def open_media(self, options: MediaOptions) -> tuple[MediaFamily | None, str | None]:
        if not families.is_multimodal(self.config):
            return None, None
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
                raise Refusal(f"Cannot load the processor of {self._name}: {first_line(error)}") from None
            lacks_torchvision = "torchvision" in str(error).lower() and not is_torchvision_available()
            fault = NEEDS_TORCHVISION if lacks_torchvision else f"its processor fails ({first_line(error)})"
            if "vision_config" in self.config.sub_configs and "vision_config" not in self._json("config.json"):
                fault = NO_VISION_ENCODER
        # The processor's template is the one that knows media.
        template = (media and media.chat_template) or self._json("chat_template.json").get("chat_template")
        self.tokenizer.chat_template = template or self.tokenizer.chat_template
        self._versions.check(self._described_by)
        return media, fault

    def read_file(self, name: str) -> bytes | None:
        file = self.folder / name
        if self._on_hub and not file.is_file() and name in hub.listed_files(self._name, self.folder):
            with disable_progress_bars():
                hub.download(self._name, [name], self.folder.name, self._option)
        self._further.setdefault(name, FileVersions([file]))
        try:
            return file.read_bytes() if file.is_file() else None
        except OSError as error:
            raise Refusal(f"Cannot read {file}: {error}") from None

    def have_changed(self) -> bool:
        watched = (self._versions, *self._further.values())
        return any(versions.have_changed() for versions in watched) or self._find_descriptions() != self._described_by

    def fetch_weights(self) -> list[Path]:
        names = self._weight_files()
        if self._on_hub and not all((self.folder / name).is_file() for name in names):
            hub.download(self._name, names, self.folder.name, self._option)  # a snapshot is named for its commit
        for name in names:
            if not (self.folder / name).is_file():
                raise Refusal(f"{self._name} has no {name}. Only safetensors are read, since a pickle can run code.")
        return [self.folder / name for name in names]

    def source(self, files: list[Path]) -> WeightSource:
        return MlxLayouts(SafetensorsFiles(files, self._quantisation), self.architecture)

    def reads_as(self, other: "TransformersFolder") -> bool:
        """Whether `source` reads the other checkpoint's weights correctly. Formats differ in what a tensor means."""
        mine, theirs = self._quantisation, other._quantisation
        if isinstance(theirs, ModuleReader):
            return type(mine) is type(theirs) and vars(mine) == vars(theirs)
        return theirs is None or type(mine) is type(theirs)  # in MLX's formats, the shapes decide

    @cached_property
    def _quantisation(self) -> Quantisation | None:
        """The format of quantised weights, if any.

        Settings may be left over in an unquantised copy, so the weights' names decide. Without an index, that fetches
        them.
        """
        if not may_be_quantised(self.config, self._descriptions):
            return None
        if not says_quantised(self.config):
            names = self._weight_map or SafetensorsFiles(self.fetch_weights()).as_stored()
            if not any(name.endswith(PART_ENDINGS) for name in names):
                return None
        return quantisation_of(self.config, self.architecture, self._json)

    @cached_property
    def _weight_map(self) -> dict[str, str]:
        """The file of each tensor, if there is an index."""
        return dict(self._json("model.safetensors.index.json").get("weight_map", {}))

    def _weight_files(self) -> list[str]:
        """The names of the weight files. Many mlx-vlm conversions keep a stale index, which is then ignored."""
        indexed = set(self._weight_map.values())
        present = hub.listed_files(self._name, self.folder) if self._on_hub else files_in(self.folder)
        models = whole_models(present)
        if indexed:
            return models["model"] if "model" in models and indexed.isdisjoint(present) else sorted(indexed)
        if "model" in models or not models:
            return models.get("model", ["model.safetensors"])
        # Older versions of AutoGPTQ and mlx-lm give their files other names.
        name = min(models) if len(models) == 1 else self._base_name()
        if name not in models:
            raise Refusal(
                f"{self._name} has no model.safetensors, and has several others: {', '.join(sorted(models))}. "
                "Give a folder that has only one of them."
            )
        return models[name]

    def _base_name(self) -> str:
        settings = self._json("quantize_config.json") or self._json("config.json").get("quantization_config")
        return str(settings.get("model_file_base_name")) if isinstance(settings, dict) else ""

    def _add_vocabulary_files(self) -> None:
        """Add an encoder's vocabulary files. Other models omit them, so that their fingerprints do not change."""
        self._read_descriptions([self.folder / "config.json"])
        if not is_built_in_encoder(self._json("config.json")) or (self.folder / "tokenizer.json").is_file():
            return
        self._patterns = self._patterns + VOCABULARY_FILES
        if self._on_hub and not any((self.folder / name).is_file() for name in VOCABULARY_FILES):
            with disable_progress_bars():
                hub.download(self._name, VOCABULARY_FILES, self.folder.name, self._option)

    def _find_descriptions(self) -> list[Path]:
        return sorted(file for pattern in self._patterns for file in self.folder.glob(pattern) if file.is_file())

    def _read_descriptions(self, files: list[Path]) -> None:
        """Read and hash the small files together, so that the hash is of what was loaded even if they change later."""
        self._digest = xxhash.xxh3_128()
        self._descriptions: dict[str, bytes] = {}
        for file in files:
            try:
                content = file.read_bytes()
            except OSError as error:
                raise Refusal(f"Cannot read {file}: {error}") from None
            if file.name not in SETTINGS_FILES:
                self._digest.update(content)
            if file.name != "tokenizer.json":  # large, and read only by transformers
                self._descriptions[file.name] = content

    def _check_known(self, model_type: Any, trusts_code: bool) -> None:
        has_code = bool(self._json("config.json").get("auto_map"))
        if str(model_type) not in CONFIG_MAPPING and not (has_code and trusts_code):
            own_code = " It also brings code of its own. If you trust that, add model.trust_remote_code=true."
            raise Refusal(f"{self._name} is a {model_type} model, {UNKNOWN_TYPE}" + (own_code if has_code else ""))

    def _check_parts_known(self, error: Exception) -> None:
        """Refuse a sub-config of a type that transformers does not know, if the error names that type."""
        for part in self._json("config.json").values():
            model_type = part.get("model_type") if isinstance(part, dict) else None
            if model_type and str(model_type) not in CONFIG_MAPPING and str(model_type) in first_line(error):
                raise Refusal(f"A part of {self._name} is a {model_type} model, {UNKNOWN_TYPE}") from None

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self._descriptions.get(name, b"{}")))
        except (ValueError, TypeError) as error:
            raise Refusal(f"Cannot read {self.folder / name}: {error}") from None
