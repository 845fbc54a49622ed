"""The model that `pipeline.run` keeps loaded from one call with keywords to the next."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.core.options import Options
from pipeline.errors import Refusal
from pipeline.plan.model_pool import Keeper, PooledModel


class LastModel:
    """Keeps the last job's first model loaded, until a job asks for another model or the model's files change."""

    def __init__(self) -> None:
        self._model: PooledModel | None = None
        self._opened_in: Path | None = None  # the working directory, where a relative `cache.storage` starts
        self._lock = threading.Lock()
        self._inherited: list[PooledModel | None] = []

    @contextmanager
    def keeper_for(self, options: Options) -> Iterator[Keeper | None]:
        """Hold the model for one job. None means that the job opens models of its own."""
        if options.executor.backend == "ray":
            self.free_gpu()
        if options.dry_run or options.executor.backend == "ray" or not self._lock.acquire(blocking=False):
            yield None
            return
        try:
            yield self
        except Refusal:
            raise
        except BaseException:  # the job may have stopped in the middle of a step
            self.unload()
            raise
        finally:
            self._lock.release()

    def check_serves(self, options: Options) -> None:
        """Refuse nothing, since it can open another model for any job."""

    def model_for(self, options: Options, is_first: bool) -> PooledModel | None:
        if not is_first:
            return None
        if self._model and self._can_serve(self._model, options):
            self._model.begin_job(options)
            self._model.forget_inexact_prefixes()
        else:
            model = PooledModel(options, is_kept=True)  # this reads no weight, and its refusal leaves the last in place
            self.unload()
            self._model, self._opened_in = model, Path.cwd()
        return self._model

    def unload(self) -> None:
        """Free the model. The caller must hold the lock."""
        model, self._model = self._model, None
        if model:
            model.close()

    def free(self) -> None:
        """Free the model, once any job that is using it has ended."""
        with self._lock:
            self.unload()

    def free_gpu(self) -> None:
        """Free a model that is on a GPU, since its KV cache leaves no memory for the next job's own model."""
        if self._lock.acquire(blocking=False):
            try:
                if self._model and self._model.backend.has_own_memory:
                    self.unload()
            finally:
                self._lock.release()

    def disown(self) -> None:
        """Drop the model in a forked process, without freeing it. That would wait for threads that the fork lacks."""
        self._inherited.append(self._model)
        self._model, self._lock = None, threading.Lock()

    def _can_serve(self, model: PooledModel, options: Options) -> bool:
        has_moved = options.cache.storage and Path.cwd() != self._opened_in
        return not (has_moved or model.fixed_option_changed_by(options) or model.checkpoint.may_have_changed())


LAST_MODEL = LastModel()
os.register_at_fork(after_in_child=LAST_MODEL.disown)
