"""One content in two forms: a row for a job, and what transformers is given."""

import base64
from functools import cached_property

import numpy as np
import torch

from pipeline.core.options import MediaOptions
from pipeline.media.video import decode_frames
from tests.support.media import encoded, picture, video, wav
from tests.support.media_reference import reference_for


def noise(seconds, seed):
    """As it comes back from 16-bit PCM, within a rounding."""
    return np.random.default_rng(seed).normal(0, 0.1, round(seconds * 16_000)).astype(np.float32) * (1 + seed % 3) / 2


class Clip:
    def __init__(self, frames, seed=0, rate=2, images=None):
        self._images = images or [picture(100 * seed + at) for at in range(frames)]
        self.frames, self.rate = frames, rate

    @cached_property
    def data(self):
        """Made when it is used, so that a file's other tests run without a codec."""
        return video(self._images, self.rate)

    def sampled(self, count):
        indexes = np.rint(np.linspace(0, self.frames - 1, count)).astype(int).tolist()
        frames = list(decode_frames(self.data, indexes, MediaOptions()))
        return frames, [index / self.rate for index in indexes], self.frames / self.rate


def _part(each):
    if isinstance(each, str):
        return {"type": "text", "text": each}
    if isinstance(each, np.ndarray):
        return {"type": "input_audio", "input_audio": {"data": base64.b64encode(wav(each)).decode(), "format": "wav"}}
    kind, data = ("video", each.data) if isinstance(each, Clip) else ("image", encoded(each))
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:{kind}/*;base64,{base64.b64encode(data).decode()}"}}


def row_of(content):
    return {"messages": [{"role": "user", "content": list(map(_part, content))}]}


def error_of(row, path, content, frames=None, split=False):
    """The largest error in a logprob. `frames` has the count for each clip, by default all that it has."""
    counts = iter(frames or [part.frames for part in content if isinstance(part, Clip)])
    content = [part.sampled(next(counts)) if isinstance(part, Clip) else part for part in content]
    assert row["error"] is None
    length, logprobs = reference_for(path).logprobs(content, row["generated_tokens"], split)
    assert row["num_input_tokens"] == length
    return distance(row, logprobs)


def distance(row, logprobs):
    tokens = row["generated_tokens"]
    errors = (logprobs[range(len(tokens)), tokens] - torch.tensor(row["logprobs"])).abs().tolist()
    for tops, expected in zip(row["top_logprobs"], logprobs, strict=True):
        errors += [abs(top["logprob"] - expected[top["token"]].item()) for top in tops]
        errors.append(expected.max().item() - expected[tops[0]["token"]].item())
    return max(errors)


def first_logprobs(row):
    return torch.tensor([top["logprob"] for top in row["top_logprobs"][0]])


def differ(first, second):
    return (first_logprobs(first) - first_logprobs(second)).abs().max() > 0.01
