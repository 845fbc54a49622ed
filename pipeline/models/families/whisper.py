"""Whisper. A stretch of sound comes before the tokens in the cache, as the keys and values of cross-attention."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from pipeline.core.options import MediaOptions
from pipeline.errors import Refusal, suggestion
from pipeline.media.item import Item
from pipeline.media.loader import MediaLoader, Senses
from pipeline.models.architecture import sound_positions
from pipeline.models.families.media import Files, Inputs, MediaFamily, Transcription

MULTILINGUAL_VOCABULARY = 51865


class Whisper(MediaFamily):
    renames: ClassVar = {"model.encoder.": "encoder.", "model.decoder.": "model.", "proj_out.": "lm_head."}
    options = ("language", "translate")

    def __init__(self, files: Files, options: MediaOptions) -> None:
        super().__init__(files, options)
        self._spectrum = WhisperFeatureExtractor.from_pretrained(files.folder)
        self.senses = Senses(("audio",), self._spectrum.sampling_rate, self._spectrum.n_samples)
        self.placeholders = {"audio": self.tokenizer.convert_tokens_to_ids("<|startofprev|>")}

        generation, start = files.generation, self.config.decoder_start_token_id
        languages = self._languages(generation)
        # A fine-tuned checkpoint may be pinned to a language and a task.
        wanted = (options.language or generation.get("language") or "").strip("<|>").lower()
        language = TO_LANGUAGE_CODE.get(wanted, wanted) or None
        translates = options.translate or generation.get("task") == "translate"
        if language and language not in (languages or ["en"]):
            known = [*languages, *TO_LANGUAGE_CODE] if languages else []
            mend = "Give a code such as de, or a name such as German." if languages else "It knows only English."
            raise Refusal(f"The model does not know media.language={wanted}.{suggestion(language, known)} {mend}")
        if options.translate and not languages:
            raise Refusal("media.translate needs a multilingual model, and this one knows only English.")

        task, plain = self.tokenizer.convert_tokens_to_ids(
            ["<|translate|>" if translates else "<|transcribe|>", "<|notimestamps|>"]
        )
        self.transcription = Transcription(
            prompt=(start, languages.get(language or "", start), task, plain) if languages else (start, plain),
            language=language if languages else "en",
            languages={token: code for code, token in languages.items()},
            suppressed=tuple(generation.get("suppress_tokens") or ()),
            suppressed_first=tuple(generation.get("begin_suppress_tokens") or ()),
        )

    def count(self, item: Item) -> int:
        return sound_positions(self.config)

    def prepare(self, item: Item, loader: MediaLoader) -> list[Inputs]:
        features = self._spectrum(loader.sound(item), sampling_rate=self.senses.sample_rate, return_tensors="np")
        return [{"features": features["input_features"]}]

    def modules(self) -> dict[str, nn.Module]:
        return {"encoder": WhisperEncoder(self.config)}

    def encode(self, modules: nn.ModuleDict, inputs: dict[str, Tensor]) -> Tensor:
        states = modules["encoder"](inputs["features"]).last_hidden_state[0]
        return nn.functional.pad(states, (0, 0, 0, sound_positions(self.config) - len(states)))

    def _languages(self, generation: dict[str, Any]) -> dict[str, int]:
        """Empty for a model of English only. Older checkpoints list them only in the tokenizer."""
        tokens = generation.get("lang_to_id")
        if not tokens and self.config.vocab_size >= MULTILINGUAL_VOCABULARY:
            added = self.tokenizer.get_added_vocab()
            tokens = {name: added[name] for code in TO_LANGUAGE_CODE.values() if (name := f"<|{code}|>") in added}
        return {name.strip("<|>"): token for name, token in (tokens or {}).items()}
