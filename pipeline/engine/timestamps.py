"""Timestamp tokens: the rules for where a speech model may write them, and the segments that they mark."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.constraints import Processor
from pipeline.media.item import Item
from pipeline.media.silence import Span
from pipeline.models.families.media import Timestamps

# A model's times are rough. One that is this near to where a sound begins or ends is taken to mean that edge.
SNAP_SECONDS = 0.6
# When a model says that it has finished, this much more of the same sound is its last word, and not speech it missed.
TAIL_SECONDS = 1.0


class Segment(NamedTuple):
    """A phrase. Its times are counted in samples, from the start of the recording."""

    start: int
    end: int
    tokens: list[int]  # of its text


@dataclass(frozen=True)
class TimestampRules:
    """A factory of the logit processor. A segment is a time, some text and a later time, and none goes back."""

    timestamps: Timestamps
    prompt_length: int
    suppressed: tuple[int, ...]

    def __call__(self) -> Processor:
        return self._process

    def _process(self, tokens: list[int], logits: NDArray[np.float32]) -> NDArray[np.float32]:
        zero, written, scores = self.timestamps.zero, tokens[self.prompt_length :], logits.copy()
        scores[list(self.suppressed)] = -np.inf  # here, since they must not count against a time below
        times = [token for token in written if token >= zero]
        if not written:
            scores[:zero] = scores[zero + self.timestamps.latest_first + 1 :] = -np.inf
        elif written[-1] < zero:  # inside a segment, which must have some length
            scores[zero : times[-1] + 1] = -np.inf
        elif len(times) % 2:  # a segment has just opened
            scores[zero:] = -np.inf
        else:  # one has just closed, so another opens or the transcript ends
            scores[: self.timestamps.text_end] = scores[zero : times[-1]] = -np.inf
        # A time's probability is spread over many tokens, so they compete with the likeliest other token together.
        if np.logaddexp.reduce(scores[zero:], dtype=np.float64) > scores[:zero].max():
            scores[:zero] = -np.inf
        return scores


class Reading(NamedTuple):
    """What one pass of the model made of a stretch of audio."""

    segments: list[Segment]
    num_tokens: int  # how many of its tokens they come from
    rest: Span | None  # the samples that it did not get to, which need a pass of their own


def read_segments(tokens: Sequence[int], item: Item, timestamps: Timestamps, may_go_on: bool) -> Reading:
    """The segments of a stretch's tokens, with the model's own times. One left open lasts to the stretch's end."""
    (first, last), places = item.samples, [at for at, token in enumerate(tokens) if token >= timestamps.zero]

    def time(at: int) -> int:
        return min(first + (tokens[at] - timestamps.zero) * timestamps.step, last) if at < len(tokens) else last

    segments = [
        Segment(
            time(opening), time(closing), [token for token in tokens[opening:closing] if token < timestamps.text_end]
        )
        for opening, closing in zip(places[::2], [*places[1::2], len(tokens)], strict=False)
    ]
    num_closed, is_open = divmod(len(places), 2)
    if may_go_on and num_closed:
        sounds, closed = item.sounds or (), segments[num_closed - 1]
        begun, done = (_snap(edge, sounds, timestamps.rate) for edge in (closed.start, closed.end))
        done = done if done > max(begun, closed.start) else closed.end  # never hear a whole segment again
        tail = 0 if is_open else TAIL_SECONDS * timestamps.rate
        if any(start >= done or end > done + tail for start, end in sounds):
            return Reading(segments[:num_closed], places[-1] + 1, (done, last))
    return Reading(segments, len(tokens), None)


def fit_to_sounds(segments: Sequence[Segment], sounds: Sequence[Span], rate: int) -> list[Segment]:
    """Take the pauses off both ends of a stretch's segments. Words that are left with no time join a neighbour."""
    fitted: list[Segment] = []
    waiting: list[int] = []
    for start, end, tokens in (segment for segment in segments if segment.tokens):
        start, end = _snap(start, sounds, rate), _snap(end, sounds, rate)
        heard = [(max(start, first), min(end, last)) for first, last in sounds if max(start, first) < min(end, last)]
        if heard:
            fitted.append(Segment(heard[0][0], heard[-1][1], waiting + tokens))
            waiting = []
        elif fitted and not waiting and start <= fitted[-1].end:
            fitted[-1].tokens.extend(tokens)
        else:
            waiting += tokens
    if waiting:
        start, _, tokens = fitted.pop() if fitted else (sounds[0][0], 0, [])
        fitted.append(Segment(start, sounds[-1][1], tokens + waiting))
    return fitted


def _snap(time: int, sounds: Sequence[Span], rate: int) -> int:
    for sound in sounds:
        edge = min(sound, key=lambda edge: abs(edge - time))
        if sound[0] < time < sound[1] and abs(edge - time) < SNAP_SECONDS * rate:
            return edge
    return time
