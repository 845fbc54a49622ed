"""Runs a model's decode steps through graphs, each of which is captured once its size of step has come a few times."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.backends.device.attention import Batch
from pipeline.backends.protocols import ForwardPass
from pipeline.backends.torch.arrays import EagerStep, TorchArrays
from pipeline.backends.torch.graphs import trial
from pipeline.backends.torch.graphs.buffers import StaticBuffers
from pipeline.backends.torch.graphs.capture import Capture, Work
from pipeline.backends.torch.graphs.padding import MAX_ROWS, bucket_of, only_decodes, padded
from pipeline.backends.torch.trials import Trials, agree
from pipeline.core.step import Step
from pipeline.errors import first_line

NAME = "a CUDA graph"
# A capture costs the host about as much as two eager steps. The first of these also compiles what the size needs.
EAGER_STEPS = 2


class Prepared(NamedTuple):
    """A padded step, whose uploads are in the static buffers."""

    inputs: Any
    key: Hashable  # equal for steps that launch the same operations on the same memory


class Graph(NamedTuple):
    replay: Work
    inputs: Any  # of the step that was captured. They keep alive what the graph reads, and hold its flags


class DecodeGraphs:
    """`Graphs`. A step is padded whether or not its graph exists yet, so the moment of capture changes no answer."""

    def __init__(self, xp: TorchArrays, trials: Trials, capture: Capture) -> None:
        self._xp, self._trials, self._capture = xp, trials, capture
        self._buffers = StaticBuffers(xp)
        self._results: Tensor | None = None  # where every graph leaves its result, so that the pool holds none
        self._tried_rows = 0  # the largest size that has had a trial
        self._most_rows = 0  # for this job. An earlier one's graphs must not change which of its steps are padded
        self._is_dropped = False
        self._graphs: dict[Hashable, Graph] = {}
        self._uses = Counter[Hashable]()
        self._adapters: list[Any] = []
        self.captures = self.replays = 0

    def start(self, miniature: Callable[[int, int], ForwardPass], rows: int, page_size: int) -> str:
        if self._xp.graph_obstacle:
            return self._xp.graph_obstacle
        bucket = rows and bucket_of(min(rows, MAX_ROWS))
        if bucket > self._tried_rows and not self._is_dropped:
            script = trial.script(rows, page_size)
            eager, replayed = (miniature(script.slots, script.states) for _ in range(2))
            try:
                self._prepare(replayed, script.decodes[0], self._tokens_of(script.decodes[0]), bucket)
            except EagerStep as reason:
                return str(reason)
            agrees = partial(self._agrees, eager, replayed, script, bucket)
            self._is_dropped, self._tried_rows = not self._trials.passes(NAME, bucket, agrees), bucket
        self._most_rows = 0 if self._is_dropped else bucket
        return ""

    def run(self, model: ForwardPass, step: Step, tokens: Tensor) -> tuple[Batch, Tensor] | None:
        rows = len(step.tokens)
        if rows > self._most_rows or not only_decodes(step):
            return None
        if step.adapters and list(step.adapters) != self._adapters:  # a graph would keep its adapter on the device
            self.forget()
            self._adapters = list(step.adapters)
        try:
            inputs, key = self._prepare(model, step, tokens, bucket_of(rows))
        except EagerStep:
            return None
        self._uses[key] += 1
        if key not in self._graphs and self._uses[key] > EAGER_STEPS:
            try:
                self._graphs[key] = self._captured(model, inputs)
            except RuntimeError as error:  # which is what torch raises for a full device too
                self._drop(first_line(error).rstrip("."))
                return None
        if graph := self._graphs.get(key):
            inputs, x = graph.inputs, self._replayed(graph)
        else:
            x = model.forward(inputs)
        return replace(inputs.batch, step=step, finite=[flags[:rows] for flags in inputs.batch.finite]), x[:rows]

    def forget(self) -> None:
        self._graphs.clear()
        self._uses.clear()

    def _prepare(self, model: ForwardPass, step: Step, tokens: Tensor, bucket: int) -> Prepared:
        self._buffers.begin()
        with self._xp.uploading_to(self._buffers):
            all_tokens = self._xp.upload(np.zeros(bucket, np.int64))
            inputs = model.prepare(padded(step, bucket), all_tokens)
        layout = self._buffers.send()
        all_tokens[: len(tokens)] = tokens  # they may have been sampled by a step that is still running
        return Prepared(inputs, (layout, *map(bool, (step.adapters, step.mrope_positions, step.long_context))))

    def _captured(self, model: ForwardPass, inputs: Any) -> Graph:
        def work() -> None:
            assert self._results is not None
            x = model.forward(inputs)
            self._results[: len(x)] = x

        self.captures += 1
        return Graph(self._capture(work), inputs)

    def _replayed(self, graph: Graph) -> Tensor:
        assert self._results is not None
        graph.replay()
        self.replays += 1
        return self._results

    def _drop(self, fault: str) -> None:
        self._trials.drop(NAME, self._tried_rows, fault)
        self._is_dropped, self._most_rows = True, 0
        self.forget()

    def _agrees(self, eager: ForwardPass, replayed: ForwardPass, script: trial.Script, bucket: int) -> bool:
        """Whether a replayed step agrees with an eager one. This trial also sizes the graphs' memory pool.

        Both steps are padded, since other rounding could send a token to another expert.
        """

        def forward(model: ForwardPass, step: Step) -> Tensor:
            x: Tensor = model.forward(model.prepare(step, self._tokens_of(step)))
            return x

        first, *later = script.decodes
        for model in (eager, replayed):
            forward(model, script.prefill)
            x = forward(model, padded(first, bucket))
        self.forget()  # the graphs so far write to the results that are replaced here
        self._results, graph = torch.empty_like(x), None
        torch.cuda.empty_cache()  # a capture cannot reclaim what torch has cached, such as an earlier job's KV pool
        for step in later:
            inputs = self._prepare(replayed, step, self._tokens_of(step), bucket).inputs
            graph = graph or self._captured(replayed, inputs)
            results = self._replayed(graph), forward(eager, padded(step, bucket))
            # A model that overflows does so on both paths, and its rows get their own error.
            found, expected = (x[: len(step.tokens)].nan_to_num(0, 0, 0) for x in results)
            if not agree(found, expected):
                return False
        return True

    def _tokens_of(self, step: Step) -> Tensor:
        return self._xp.upload(np.array(step.tokens, np.int64))
