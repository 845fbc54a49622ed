"""Timestamp tokens: the rules for where a speech model may write them, and the segments that they mark."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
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
        elif len(written) == 1 or written[-2] >= zero:  # a segment has just opened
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

    segments, closings = [], []
    for opening, closing in pairwise([*places, len(tokens)]):
        if text := [token for token in tokens[opening:closing] if token < timestamps.text_end]:
            segments.append(Segment(time(opening), time(closing), text))
            closings += [closing] if closing < len(tokens) else []
    if may_go_on and closings:
        has_finished = closings[-1] == len(tokens) - 2  # only the end token follows
        closed, sounds = segments[: len(closings)], item.sounds or ()
        done = _heard_until(closed[-1], sounds, timestamps.rate)
        tail = TAIL_SECONDS * timestamps.rate if has_finished else 0
        if any(start >= done or end > done + tail for start, end in sounds):
            return Reading(closed, places[-1] + 1, (done, last))
    return Reading(segments, len(tokens), None)


def fit_to_sounds(segments: Sequence[Segment], sounds: Sequence[Span], rate: int) -> list[Segment]:
    """Take the pauses off both ends of a stretch's segments. Words that are left with no time join a neighbour."""
    fitted: list[Segment] = []
    waiting: list[int] = []
    for start, end, tokens in segments:
        start, end = _snap(start, sounds, rate), _snap(end, sounds, rate)
        if heard := _within(sounds, start, end):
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


def _heard_until(segment: Segment, sounds: Sequence[Span], rate: int) -> int:
    """Where the next pass starts: at the edge of a sound if one is near, but never so as to repeat the segment."""
    end = _snap(segment.end, sounds, rate)
    return end if _within(sounds, segment.start, end) else segment.end


def _within(sounds: Sequence[Span], start: int, end: int) -> list[Span]:
    return [(max(start, first), min(end, last)) for first, last in sounds if max(start, first) < min(end, last)]


def _snap(time: int, sounds: Sequence[Span], rate: int) -> int:
    """The nearer edge of the sound that this time is in, if it is near enough."""
    for sound in sounds:
        edge = min(sound, key=lambda edge: abs(edge - time))
        if sound[0] < time < sound[1] and abs(edge - time) < SNAP_SECONDS * rate:
            return edge
    return time
