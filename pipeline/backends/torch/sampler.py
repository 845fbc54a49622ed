"""The torch backend's sampler, which uses Triton's kernels for a vocabulary once they have passed their trial on it."""

from array import array
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pipeline.backends import host_sampling
from pipeline.backends.device.operations import DeviceOperations
from pipeline.backends.device.sampler import DeviceSampler, sampled_outputs
from pipeline.backends.device.sampling import SamplingKernel, transformed
from pipeline.backends.draws import draws_of
from pipeline.backends.specs import LogitTransform
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.trials import Trials
from pipeline.core.masks import packed
from pipeline.core.step import Biases, SamplingMetadata, Step, TokenOutput

TRIAL_TOP, TRIAL_TOLERANCE = 3, 1e-3
LIKELY_TOKENS, LIKELY_LOGIT = 24, 20  # in a trial. The rest weigh so little that no draw is a close call


class TorchSampler(DeviceSampler):
    _xp: TorchArrays

    def __init__(
        self, ops: DeviceOperations, active: Callable[[], AbstractContextManager[None]], trials: Trials
    ) -> None:
        super().__init__(ops, active)
        self._trials = trials

    def expect(self, vocabulary_size: int, transform: LogitTransform | None) -> None:
        if not self._trials.tries_triton:
            return
        with self._active():
            trial = partial(self._agrees, vocabulary_size, transform or LogitTransform())
            if self._trials.passes("Triton's sampling", (vocabulary_size, transform), trial):
                self._kernels[vocabulary_size] = self._in_triton(vocabulary_size)

    def _in_triton(self, vocabulary_size: int) -> SamplingKernel:
        from pipeline.backends.torch.kernels.sampling import TritonSampling

        return TritonSampling(self._xp, vocabulary_size)

    def _agrees(self, vocabulary_size: int, transform: LogitTransform) -> bool:
        """Whether the kernel agrees with the native sampler, which sums in float64 and orders ties by a fixed rule."""
        kernel, (logits, step) = self._in_triton(vocabulary_size), _trial_step(vocabulary_size, transform)
        logits, draws = self._xp.cast(logits, self._ops.dtype), draws_of(step, vocabulary_size, kernel.new_masks)
        columns = kernel.sample(logits.to(self._xp.device), transform, draws, TRIAL_TOP, None)
        columns = dict(zip(columns, self._xp.download([*columns.values()])(), strict=True))
        found = sampled_outputs(kernel.read(columns, TRIAL_TOP), draws)
        on_host = transformed(self._xp, logits, transform).numpy()
        return all(map(_are_alike, found, host_sampling.sample(self._host_kernels, on_host, draws, TRIAL_TOP)))


def _trial_step(vocabulary_size: int, transform: LogitTransform) -> tuple[Tensor, Step]:
    """Logits, and a few rows that together take every path through the kernels."""
    noise, unit = np.random.default_rng(0), min(1, (transform.soft_cap or np.inf) / (1.5 * LIKELY_LOGIT))
    likely = array("i", noise.permutation(vocabulary_size)[:LIKELY_TOKENS].tolist())
    allowed = noise.random(vocabulary_size) < 0.7
    allowed[likely[0]] = True
    biases = Biases(likely[::3] + likely[::2], array("d", [-unit]) * (len(likely[::3]) + len(likely[::2])))
    sampling = [
        SamplingMetadata.for_logprobs(likely),
        SamplingMetadata(0.8 * unit, 0, 1, 0, 1, allowed=packed(allowed)),
        SamplingMetadata(0.9 * unit, 12, 0.9, 0.02, 1.05, likely[::2], packed(allowed), True, biases=biases),
    ]
    logits = noise.standard_normal((len(sampling), vocabulary_size), np.float32)
    logits[:, likely] += LIKELY_LOGIT
    step = Step(1, sampling=sampling, uniforms=array("d", [0, 0.61, 0.73]))
    return torch.from_numpy(logits * (unit / transform.scale)), step


def _are_alike(found: TokenOutput, expected: TokenOutput) -> bool:
    """Whether two results are equal but for rounding. The bound is far below 1, so token ids must match exactly."""
    ours, native = (
        np.hstack([output.token, output.logprob or 0, np.ravel(output.top or []), output.values or []])
        for output in (found, expected)
    )
    return ours.shape == native.shape and bool((abs(ours - native) <= TRIAL_TOLERANCE).all())
