"""A model, whatever files hold it. Weights are fetched only when asked for."""

from dataclasses import fields
from functools import cached_property
from pathlib import Path

from pipeline.core.options import MediaOptions, ModelOptions
from pipeline.errors import Refusal
from pipeline.models import families
from pipeline.models.families.classifiers import classifier_head
from pipeline.models.families.media import Transcription
from pipeline.models.loading import heads
from pipeline.models.loading.gguf.names import means_gguf
from pipeline.models.loading.model_files import ModelFiles
from pipeline.models.loading.prefixes import decoder_renames
from pipeline.models.loading.transformers_folder import TransformersFolder
from pipeline.models.loading.weights import Weights
from pipeline.models.pooled.head import Head
from pipeline.models.pooled.labels import Labels, read_labels
from pipeline.models.pooled.sentence_modules import MODULES_FILE, SentenceModules

DEFAULT_MEDIA = MediaOptions()
OPTIONS_OF_KINDS = {"image": ["max_pixels", "max_frames"], "video": ["max_seconds"], "audio": ["max_seconds"]}


class Checkpoint:
    """A model's config, tokenizer and architecture, and its `media` family if we can run its media.

    A multimodal model whose media we cannot run still runs on text, and its `media_fault` says why.
    """

    def __init__(self, options: ModelOptions, media: MediaOptions = DEFAULT_MEDIA, option: str = "model") -> None:
        """`option` is the one that named the model, for messages."""
        if not options.path:
            raise Refusal("No model is named. Give model=NAME, a hub id, a folder or a GGUF file.")
        self.name, self.trusts_code = options.path, options.trust_remote_code
        self.files = files = _open_files(self.name, options, option)
        self.config, self.tokenizer, self.architecture = files.config, files.tokenizer, files.architecture
        self.is_multimodal = families.is_multimodal(self.config)
        self.has_released_media = self.config.model_type in families.RELEASED_MEDIA_TYPES
        self.media, self.media_fault = files.open_media(media)
        self._check_media_options(media)

    @property
    def is_quantised(self) -> bool:
        return self.files.is_quantised

    @property
    def transcription(self) -> Transcription | None:
        """How to prompt the model, if it only transcribes audio."""
        return self.media.transcription if self.media else None

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a sequence."""
        return self.files.end_tokens

    @cached_property
    def weights(self) -> Weights:
        return self._open_weights(self.files.fetch_weights())

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content of every file that shapes answers."""
        digest = self.files.digest.copy()
        for file in filter(Path.is_file, self.weights.files):
            with file.open("rb") as stream:
                while block := stream.read(2**20):
                    digest.update(block)
        self.weights.check_unchanged()
        return digest.hexdigest()

    @cached_property
    def has_sentence_modules(self) -> bool:
        return self.files.read_file(MODULES_FILE) is not None

    @cached_property
    def sentence_modules(self) -> SentenceModules | None:
        """What sentence-transformers saved with it, if anything. Raises `Refusal` for modules that we do not run."""
        if not self.has_sentence_modules:
            return None
        return SentenceModules(self.name, self.files.read_file, self.config.model_type, self.architecture.hidden_size)

    @cached_property
    def labels(self) -> Labels | None:
        """What its outputs mean, if it is a sequence classifier."""
        return read_labels(self.config)

    @cached_property
    def classifier_head(self) -> Head:
        """The layers of a sequence classifier after its pooling. This fetches the weights."""
        return classifier_head(self.name, self.config, self.weights, self.architecture.hidden_size)

    @cached_property
    def head_fault(self) -> str | None:
        """Why it has no next-token logits, or None if it has. This fetches the weights."""
        if self.architecture.is_bidirectional:
            return f"{self.name} is an encoder, which does not predict text"
        fault = heads.fault_in_config(self.name, self.config)
        return fault or heads.fault_in_weights(self.name, self.config, self.architecture, self.weights)

    def may_have_changed(self) -> bool:
        """Whether opening it again might give another model. That is not known until its weights have been opened."""
        return "weights" not in vars(self) or self.weights.have_changed() or self.files.have_changed()

    def use_weights(self, files: list[Path]) -> None:
        self.weights = self._open_weights(files)
        vars(self).pop("fingerprint", None)

    def _open_weights(self, files: list[Path]) -> Weights:
        """The weights, with the decoder's under `model.` and `lm_head.`, wherever the checkpoint keeps them."""
        source, renames = self.files.source(files), self.media.renames if self.media else {}
        weights = Weights(source, renames)
        if encoder := self.architecture.text_encoder:
            return Weights(source, encoder.renames(weights.shapes))
        if self.architecture.is_fallback or "model.embed_tokens.weight" in weights:
            return weights
        found = decoder_renames(weights.shapes, self.architecture)
        return Weights(source, found | dict(renames) | {"model.": "encoder."}) if found else weights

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


def _open_files(name: str, options: ModelOptions, option: str) -> ModelFiles:
    if means_gguf(name):
        from pipeline.models.loading.gguf.model import GgufModel  # other checkpoints need not import the gguf package

        return GgufModel(name, options.revision, option)
    return TransformersFolder(name, options, option)
