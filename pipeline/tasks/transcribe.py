"""The task that transcribes each recording, with the times of its segments if they are wanted."""

import pyarrow as pa

from pipeline.core.options import SamplingOptions
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import Refusal
from pipeline.tasks.decoding.generation import GenerationSpec
from pipeline.tasks.generate import Generate
from pipeline.tasks.task import Sample, TaskConfig

SPOKEN_LANGUAGE = pa.field("spoken_language", pa.string())
SEGMENTS = pa.field("segments", pa.list_(pa.struct({"start": pa.float64(), "end": pa.float64(), "text": pa.string()})))
_NOT_WITH_TIMESTAMPS = {
    "stop": "a segment that is cut short has no end",
    "stop_column": "a segment that is cut short has no end",
    "ignore_eos": "what follows the end of a transcript has no time",
    "skip_special_tokens": "segments hold only text. The column generated_tokens has every token",
}


class Transcribe(Generate):
    def __init__(self, config: TaskConfig) -> None:
        super().__init__(config)
        assert config.checkpoint.transcription
        self._timestamps = config.checkpoint.transcription.timestamps
        for name, reason in _NOT_WITH_TIMESTAMPS.items():
            if self._timestamps and getattr(config.options.sampling, name) != getattr(SamplingOptions(), name):
                raise Refusal(f"media.timestamps cannot be combined with sampling.{name}: {reason}.")
        *generated, seconds = self.spec.fields
        fields = *generated, SPOKEN_LANGUAGE, *([SEGMENTS] if self._timestamps else []), seconds
        self.spec = self.spec._replace(fields=fields, reply_column=None)  # a transcript is no turn of a conversation

    def read(self, output: RequestOutput, state: GenerationSpec) -> list[Sample]:
        samples = [sample | {SPOKEN_LANGUAGE.name: output.language} for sample in super().read(output, state)]
        for sample, segments in zip(samples, output.segments, strict=False):
            if self._timestamps and not sample["error"]:
                rate, decode = self._timestamps.rate, state.output.parser.detokenizer.decode
                timed = [
                    {"start": _seconds(start, rate), "end": _seconds(end, rate), "text": text}
                    for start, end, tokens in segments
                    if (text := decode(tokens)).strip()
                ]
                sample |= {SEGMENTS.name: timed, "generated_text": "".join(str(entry["text"]) for entry in timed)}
        return samples


def _seconds(samples: int, rate: int) -> float:
    """To the millisecond, and rounded down, so that no time is past the end of the recording."""
    return samples * 1000 // rate / 1000
