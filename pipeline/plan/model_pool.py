"""The models of a run. Tasks that name the same model share its weights, its KV cache and its engine."""

import gc
from collections.abc import Callable, Container, Hashable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from pipeline.backends.protocols import Backend
from pipeline.core.compatibility import FLOAT16, Behaviour, Change
from pipeline.core.options import MediaOptions, ModelOptions, Options, SpeculationOptions
from pipeline.engine.assemble import Loaded, assemble_engine
from pipeline.engine.job_engine import JobEngine
from pipeline.engine.model_loader import Route, backend_for, check_plain_batches, forecast_route, open_model, route_of
from pipeline.engine.overflow import OverflowGuard
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import Refusal
from pipeline.media.loader import MediaLoader
from pipeline.plan.job_size import job_size
from pipeline.plan.number_types import newer_defaults, notes_on, without
from pipeline.plan.plan import Plan

FIXED = "{} is fixed when an engine is opened. Give it to pipeline.open_engine."


def model_key(options: Options) -> tuple[ModelOptions, MediaOptions]:
    """Equal for tasks that can share a model: the same checkpoint, with media prepared alike, under any adapters."""
    model = replace(options.model, adapter=None, adapter_column=None)
    with suppress(RuntimeError, OSError):  # an unknown ~user or too long a name, which the checkpoint refuses
        if model.path and (path := Path(model.path).expanduser()).exists():
            model = replace(model, path=str(path.resolve()))
    return model, replace(options.media, enabled=True)


class PooledModel:
    """One model. Opening it reads only its config and tokenizer, and `load` reads the weights."""

    def __init__(self, options: Options, is_kept: bool = False) -> None:
        """A model that `is_kept` stays loaded from one job to the next."""
        self.options = replace(options, media=replace(options.media, enabled=True))
        self.checkpoint, self.backend = open_model(self.options)
        self.key = model_key(options)
        self.notes = notes_on(self.checkpoint, self.backend, self.options)
        self._newer_defaults = newer_defaults(self.checkpoint, self.backend, self.options)
        self._undone: set[Change] = set()  # those new defaults that the backend does not use
        self._is_kept, self._loaded = is_kept, Loaded()
        self._loaded_for: object = None  # the settings that the weights and the KV pool were laid out for
        self._loader: MediaLoader | None = None
        self._engine: JobEngine | None = None
        self._route: Route | None = None
        self._finished: list[RequestOutput] = []

    @property
    def engine(self) -> JobEngine:
        assert self._engine, "the model is not loaded"
        return self._engine

    @property
    def route(self) -> Route:
        """The route that the model took when it was loaded, or else the one that it will take."""
        self._route = self._route or forecast_route(self.checkpoint)
        return self._route

    def fixed_option_changed_by(self, options: Options) -> str | None:
        """The key of an option that the model was opened with, and that has another value in `options`."""
        ours, theirs = ((*model_key(side), side.hardware, side.cache) for side in (self.options, options))
        for group, opened, asked in zip(("model", "media", "hardware", "cache"), ours, theirs, strict=True):
            if changed := [key for key, value in vars(opened).items() if value != getattr(asked, key)]:
                return f"{group}.{changed[0]}"
        is_same = options.scheduler.share_attention == self.options.scheduler.share_attention
        return None if is_same else "scheduler.share_attention"

    def check_serves(self, options: Options) -> None:
        """Refuse a job that would change what a kept model was opened with."""
        if key := self.fixed_option_changed_by(options):
            raise Refusal(FIXED.format(key))

    def model_for(self, options: Options, is_first: bool) -> "PooledModel | None":
        """A kept model is its own `Keeper`, and serves the tasks that name its checkpoint."""
        if model_key(options)[0].path != self.key[0].path:
            return None
        self.begin_job(options)
        return self

    def forget_inexact_prefixes(self) -> None:
        """Empty the device's KV cache, unless a cached prefix has exactly the bits of a recomputed one."""
        cache = self._loaded.cache
        if cache and not cache.tiers and (self.backend.name, self.route.name) != ("cpu", "built_in"):
            cache.evict_all()

    def begin_job(self, options: Options) -> None:
        self.check_serves(options)
        self.options, self._loader, self._finished = replace(options, media=self.options.media), None, []

    def backend_with(self, behaviour: Behaviour) -> Backend:
        """A backend with the number types that a job would start in. The model takes them only when it loads."""
        undone = self._lacking_in(behaviour)
        return self.backend if undone == self._undone else backend_for(self.checkpoint, without(undone, self.options))

    def media_loader(self, folder: str) -> MediaLoader:
        """The loader that its tasks share. The media encoder is loaded only if a task has asked for this."""
        assert self.checkpoint.media
        self._loader = self._loader or MediaLoader(self.options.media, folder, self.checkpoint.media.accepted_media)
        return self._loader

    def check_route(self, plan: Plan) -> None:
        """For a dry run: refuse what `load` would, once it had found the route."""
        if self.route.name == "plain":
            has_media = bool(self._loader and self._loader.is_needed)
            check_plain_batches(self.checkpoint, self._engine_options(plan), self.route.reason, has_media)

    def load(self, plan: Plan, pool_size: int) -> JobEngine:
        """Build an engine with room for its tasks' largest step. The pool's models divide the memory equally."""
        options = self._engine_options(plan)
        if (undone := self._lacking_in(plan.dataset.behaviour)) != self._undone:  # also if an earlier job overflowed
            self._undone = undone
            self.unload()
        # A GPU's KV pool took all the memory that the previous job's largest step left, so another size needs a reload.
        sampling = replace(options.sampling, seed=0)
        step_size = options.scheduler, sampling, options.speculation, pool_size, bool(self._loader)
        # The pools of recurrent states and of sliding windows are sized for the scheduler.
        architecture, rows = (
            self.checkpoint.architecture,
            (options.scheduler.max_running, options.scheduler.chunk_tokens),
        )
        by_rows = architecture.is_recurrent or any(attention.reach for attention in architecture.attentions)
        by_profile = self.backend.has_own_memory and not options.cache.device_size
        head = options.speculation.uses_head and (options.speculation.method, options.speculation.model)
        needed = options.model.is_adapted, head, by_profile and step_size, by_rows and rows
        if self._loaded.model and needed != self._loaded_for:
            self.unload()
        self._loaded_for = needed
        size = job_size(plan, self.key)

        def assemble() -> JobEngine:
            return assemble_engine(self.checkpoint, self.backend, options, self._loader, pool_size, self._loaded, size)

        try:
            self._engine = assemble()
        except BaseException:
            if self._is_kept and not self._loaded.cache:  # the model is half set up, and its ranks may have stopped
                self.unload()
            raise
        if FLOAT16 in self._newer_defaults - self._undone:
            self._engine = OverflowGuard(self._engine, partial(self._widen, assemble))
        self._route = route_of(self._engine.local.model)
        return self._engine

    def _lacking_in(self, behaviour: Behaviour) -> set[Change]:
        return {change for change in self._newer_defaults if not behaviour.has(change)}

    def _widen(self, assemble: Callable[[], JobEngine]) -> JobEngine:
        self._undone.add(FLOAT16)
        self.unload()
        gc.collect()  # so that the weights are never held twice
        return assemble()

    def _engine_options(self, plan: Plan) -> Options:
        """The options of an engine that serves all of this model's tasks."""
        tasks = [task for task in plan.tasks.values() if task.config.model_key == self.key]
        asked = [task.config.options for task in tasks]
        sampling = max(
            (options.sampling for options in asked),
            key=lambda sampling: (sampling.n, sampling.temperature, sampling.logprobs or 0),
        )
        model = max((options.model for options in asked), key=lambda model: model.is_adapted)
        speculates = any(task.reads("speculation") for task in tasks)
        speculation = self.options.speculation if speculates else SpeculationOptions()
        return replace(self.options, sampling=sampling, model=model, speculation=speculation)

    def step(self) -> None:
        """Run the engine once. That advances the requests of every task on this model."""
        self._finished += self.engine.step()

    def take_finished(self, request_ids: Container[int]) -> list[RequestOutput]:
        """Remove and return the outputs of these requests. Other tasks' outputs wait for their own stages."""
        taken = [output for output in self._finished if output.request_id in request_ids]
        self._finished = [output for output in self._finished if output.request_id not in request_ids]
        return taken

    def end_job(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.stop()
        if not self._is_kept:
            self.close()
        elif engine and engine.busy:  # the job broke off, so the cache may list KV that was never computed
            self.unload()

    def unload(self) -> None:
        """Free the weights and the cache. The next job loads the checkpoint again."""
        self.close()
        self.backend = backend_for(self.checkpoint, without(self._undone, self.options))

    def close(self) -> None:
        self._loaded.clear()
        self.backend.close()


class Keeper(Protocol):
    """What keeps a model loaded from one job to the next."""

    def check_serves(self, options: Options) -> None:
        """Refuse a job that it cannot serve."""

    def model_for(self, options: Options, is_first: bool) -> PooledModel | None:
        """The kept model for a task with these options, or None if the job must open its own."""

    def unload(self) -> None:
        """Free the weights and the cache."""


class ModelPool(dict[Hashable, PooledModel]):
    """The models that a job has opened, by `model_key`."""

    def __init__(self, kept: Keeper | None) -> None:
        self._kept = kept

    @property
    def backends(self) -> list[Backend]:
        return [model.backend for model in self.values()]

    @property
    def first(self) -> PooledModel:
        """The first task's model, whose device and route go into the metrics."""
        return next(iter(self.values()))

    def open(self, options: Options) -> PooledModel:
        """The model that the options name. It is opened on first use."""
        if (key := model_key(options)) not in self:
            kept = self._kept.model_for(options, is_first=not self) if self._kept else None
            self[key] = kept or PooledModel(options)
        return self[key]

    def close(self) -> None:
        for model in reversed(self.values()):
            model.end_job()
