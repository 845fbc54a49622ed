"""Whisper, which only transcribes: its shape, its prompt and its encoder. `whisper_decoder.py` runs its decoder."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from pipeline.backends.specs import Attention, EncoderLayers, KvCacheSpec
from pipeline.errors import NotBuiltIn, Refusal, suggestion
from pipeline.media.item import Item
from pipeline.media.loader import AcceptedMedia, MediaLoader
from pipeline.models.architecture import Architecture
from pipeline.models.families.media import Inputs, MediaFamily, Timestamps, Transcription
from pipeline.models.families.text import TextFamily
from pipeline.models.families.towers import whisper_layers
from pipeline.models.families.whisper_decoder import WhisperDecoder

MULTILINGUAL_VOCABULARY = 51865


def audio_positions(config: Any) -> int:
    """The encoder's positions, rounded up so that the tokens after them start a page of any usual size."""
    return int(-(-config.max_source_positions // 64) * 64)


class WhisperText(TextFamily):
    has_fallback = False

    def architecture(self) -> Architecture:
        config, heads, audio = self.config, self.config.decoder_attention_heads, audio_positions(self.config)
        if config.activation_function != "gelu":
            raise NotBuiltIn(f"The model's activation is {config.activation_function}, and only gelu is supported.")
        attention = Attention(heads, KvCacheSpec(heads, config.d_model // heads))
        context = audio + config.max_target_positions
        return Architecture(
            config.vocab_size, config.d_model, context, own_attention=attention, encoder_positions=audio
        )


class Whisper(MediaFamily):
    renames: ClassVar = {"model.encoder.": "encoder.", "model.decoder.": "model.", "proj_out.": "lm_head."}
    extra_options = ("language", "translate", "timestamps")
    own_decoder = WhisperDecoder

    def __post_init__(self) -> None:
        self._extractor = WhisperFeatureExtractor.from_pretrained(self.folder)
        self.accepted_media = AcceptedMedia(("audio",), self._extractor.sampling_rate, self._extractor.n_samples)
        self.placeholders = {"audio": self.tokenizer.convert_tokens_to_ids("<|startofprev|>")}

        generation, start = self.generation_config, self.config.decoder_start_token_id
        languages = self._languages(generation)
        # A fine-tuned checkpoint may be pinned to a language and a task.
        wanted = (self.options.language or generation.get("language") or "").strip("<|>").lower()
        language = TO_LANGUAGE_CODE.get(wanted, wanted) or None
        translates = self.options.translate or generation.get("task") == "translate"
        if language and language not in (languages or ["en"]):
            known = [*languages, *TO_LANGUAGE_CODE] if languages else []
            fix = "Give a code such as de, or a name such as German." if languages else "It knows only English."
            raise Refusal(f"The model does not know media.language={wanted}.{suggestion(language, known)} {fix}")
        if self.options.translate and not languages:
            raise Refusal("media.translate needs a multilingual model, and this one knows only English.")

        task = "<|translate|>" if translates else "<|transcribe|>"
        task_token, no_timestamps = self.tokenizer.convert_tokens_to_ids([task, "<|notimestamps|>"])
        language_and_task = (languages.get(language or "", start), task_token) if languages else ()
        suppressed = tuple(generation.get("suppress_tokens") or ())
        timestamps = self._timestamps(no_timestamps, suppressed) if self.options.timestamps else None
        self.transcription = Transcription(
            prompt=(start, *language_and_task) if timestamps else (start, *language_and_task, no_timestamps),
            language=language if languages else "en",
            languages={token: code for code, token in languages.items()},
            suppressed=(*suppressed, no_timestamps) if timestamps else suppressed,
            suppressed_first=tuple(generation.get("begin_suppress_tokens") or ()),
            timestamps=timestamps,
        )

    def count(self, item: Item) -> int:
        return audio_positions(self.config)

    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        features = self._extractor(loader.audio(item), sampling_rate=self._extractor.sampling_rate, return_tensors="np")
        return [{"features": features["input_features"]}]

    def modules(self) -> dict[str, nn.Module]:
        return {"encoder": WhisperEncoder(self.config)}

    def pre_norm_layers(self, modules: nn.ModuleDict) -> EncoderLayers:
        return whisper_layers(modules.get_submodule("encoder.layers"))

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        states = modules["encoder"](inputs["features"]).last_hidden_state[0]
        return nn.functional.pad(states, (0, 0, 0, audio_positions(self.config) - len(states)))

    def _timestamps(self, no_timestamps: int, suppressed: tuple[int, ...]) -> Timestamps:
        """The timestamp tokens, one for each of the encoder's positions. Older tokenizers do not name them."""
        config, zero, positions = self.config, no_timestamps + 1, self.config.max_source_positions
        exist = self.tokenizer.convert_ids_to_tokens(zero) == "<|0.00|>" or config.vocab_size - zero == positions + 1
        if not exist or zero in suppressed:
            raise Refusal(
                "media.timestamps needs timestamp tokens, and this checkpoint has none or suppresses them. "
                "Leave it out, or use model=whisper_base."
            )
        added = self.tokenizer.get_added_vocab()
        latest_first = self.generation_config.get("max_initial_timestamp_index")
        return Timestamps(
            zero=zero,
            step=self._extractor.n_samples // positions,
            rate=self._extractor.sampling_rate,
            latest_first=positions if latest_first is None else latest_first,
            text_end=self.tokenizer.eos_token_id,
            no_speech=added.get("<|nospeech|>") or added.get("<|nocaptions|>"),
        )

    def _languages(self, generation: dict[str, Any]) -> dict[str, int]:
        """Each language's token; none for an English model. Older checkpoints list them only in the tokenizer."""
        tokens = generation.get("lang_to_id")
        if not tokens and self.config.vocab_size >= MULTILINGUAL_VOCABULARY:
            added = self.tokenizer.get_added_vocab()
            tokens = {name: added[name] for code in TO_LANGUAGE_CODE.values() if (name := f"<|{code}|>") in added}
        return {name.strip("<|>"): token for name, token in (tokens or {}).items()}
