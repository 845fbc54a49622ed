"""One model, with its weights and its cache, for every step that names it."""

from dataclasses import replace

from pipeline.engine.assemble import assemble_engine, open_model
from pipeline.engine.engine import Answer, Engine
from pipeline.media.loader import MediaLoader
from pipeline.options import Options, SpeculationOptions


class ModelHost:
    engine: Engine  # once loaded

    def __init__(self, options: Options, folder: str) -> None:
        self.checkpoint, self.backend = open_model(options)
        self._options, self._folder = options, folder
        self._loader: MediaLoader | None = None
        self._inboxes: dict[int, list[Answer]] = {}

    def loader(self) -> MediaLoader:
        """The encoder is loaded only if a step has asked for this."""
        assert self.checkpoint.family
        self._loader = self._loader or MediaLoader(self._options.media, self._folder, self.checkpoint.family.senses)
        return self._loader

    def load(self, askers: list[Options], models: int, decodes: bool) -> Engine:
        """The steps' options say how large a pass through the model can be. All the `models` share memory."""
        largest = max(
            askers, key=lambda each: (each.sampling.n, each.sampling.temperature, each.sampling.logprobs or 0)
        )
        model = max((each.model for each in askers), key=lambda each: each.is_adapted)
        speculation = self._options.speculation if decodes else SpeculationOptions()
        options = replace(self._options, sampling=largest.sampling, model=model, speculation=speculation)
        self.engine = assemble_engine(self.checkpoint, self.backend, options, self._loader, models)
        return self.engine

    def deliver(self, handle: int, inbox: list[Answer]) -> None:
        self._inboxes[handle] = inbox

    def advance(self) -> None:
        """Run the engine once. That moves the rows of every step, so each answer goes to the one that asked."""
        for answer in self.engine.step():
            self._inboxes.pop(answer.handle).append(answer)

    def close(self) -> None:
        if hasattr(self, "engine"):
            self.engine.close()
        self.backend.close()
