"""One model, with its weights and its cache, for every step that names it."""

from dataclasses import replace
from pathlib import Path

from pipeline.core.options import MediaOptions, ModelOptions, Options, SpeculationOptions
from pipeline.engine.assemble import Loaded, assemble_engine
from pipeline.engine.engine import Answer, Engine
from pipeline.engine.model_loader import backend_for, open_model
from pipeline.errors import Refusal
from pipeline.media.loader import MediaLoader

FIXED = "{} is fixed when an engine is opened. Give it to pipeline.open_engine."


def model_key(options: Options) -> tuple[ModelOptions, MediaOptions]:
    """Steps that name one model share it, if they prepare media alike."""
    model, folder = (
        replace(options.model, adapter=None, adapter_column=None),
        Path(options.model.path or "").expanduser(),
    )
    model = replace(model, path=str(folder.resolve())) if model.path and folder.is_dir() else model
    return model, replace(options.media, enabled=True)


class ModelHost:
    engine: Engine  # once loaded

    def __init__(self, options: Options, is_kept: bool = False) -> None:
        """One that `is_kept` serves one job after another."""
        self.options = replace(options, media=replace(options.media, enabled=True))
        self.checkpoint, self.backend = open_model(self.options)
        self._is_kept, self._loaded = is_kept, Loaded()
        self._demands: object = None
        self._loader: MediaLoader | None = None
        self._inboxes: dict[int, list[Answer]] = {}

    def check_serves(self, options: Options) -> None:
        ours, theirs = ((*model_key(each), each.hardware, each.cache) for each in (self.options, options))
        for group, mine, other in zip(("model", "media", "hardware", "cache"), ours, theirs, strict=True):
            for key in (key for key, value in vars(mine).items() if value != getattr(other, key)):
                raise Refusal(FIXED.format(f"{group}.{key}"))
        if options.scheduler.share_attention != self.options.scheduler.share_attention:
            raise Refusal(FIXED.format("scheduler.share_attention"))

    def begin(self, options: Options) -> "ModelHost":
        self.options, self._loader, self._inboxes = replace(options, media=self.options.media), None, {}
        return self

    def loader(self, folder: str) -> MediaLoader:
        """The encoder is loaded only if a step has asked for this."""
        assert self.checkpoint.family
        self._loader = self._loader or MediaLoader(self.options.media, folder, self.checkpoint.family.senses)
        return self._loader

    def load(self, askers: list[Options], models: int, decodes: bool) -> Engine:
        """The steps' options say how large a pass through the model can be. All the `models` share memory."""
        largest = max(
            askers, key=lambda each: (each.sampling.n, each.sampling.temperature, each.sampling.logprobs or 0)
        )
        model = max((each.model for each in askers), key=lambda each: each.is_adapted)
        speculation = self.options.speculation if decodes else SpeculationOptions()
        options = replace(self.options, sampling=largest.sampling, model=model, speculation=speculation)
        # A GPU's pool has taken the memory that the earlier job's largest step left over.
        steps = options.scheduler, replace(options.sampling, seed=0), speculation, models, bool(self._loader)
        demands = model.is_adapted, self.backend.has_own_memory and not options.cache.device_size and steps
        if self._loaded.model and demands != self._demands:
            self.unload()
        self._demands = demands
        self.engine = assemble_engine(self.checkpoint, self.backend, options, self._loader, models, self._loaded)
        return self.engine

    def deliver(self, handle: int, inbox: list[Answer]) -> None:
        self._inboxes[handle] = inbox

    def advance(self) -> None:
        """Run the engine once. That moves the rows of every step, so each answer goes to the one that asked."""
        for answer in self.engine.step():
            self._inboxes.pop(answer.handle).append(answer)

    def end(self) -> None:
        """The job is over. If it broke off, the cache may promise keys that were never computed."""
        engine = vars(self).pop("engine", None)
        if engine:
            engine.stop()
        if not self._is_kept:
            self.close()
        elif engine and engine.busy:
            self.unload()

    def unload(self) -> None:
        """The next job loads the checkpoint's weights again, and starts with an empty cache."""
        self.close()
        self.backend = backend_for(self.checkpoint, self.options)

    def close(self) -> None:
        self._loaded.clear()
        self.backend.close()
