"""Runs a tiny checkpoint of any type in transformers through the engine, and compares it with transformers.

`python -m tests.support.survey` prints each type's route, and then the counts.
"""

from collections import Counter
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch

from pipeline.core.options import ModelOptions
from pipeline.engine.model_loader import forecast_route, route_of
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support.any_type import IMAGE_TEXT_TYPES, TEXT_TYPES, DoesNotBuild, save_any
from tests.support.engines import generate, open_engine, random_tokens

FIRST = random_tokens(45, seed=0)
PROMPTS = [FIRST, FIRST[:30] + random_tokens(9, seed=1), FIRST[:30] + random_tokens(3, seed=2), FIRST[:5]]
TOKENS = 3
# transformers runs these on text alone only through the language model inside them.
LANGUAGE_MODELS = dict.fromkeys(["blip-2", "instructblip", "instructblipvideo", "nemotron_h_omni"], "language_model")
LANGUAGE_MODELS |= {"blip": "text_decoder", "kosmos-2": "text_model"}


class Outcome(NamedTuple):
    route: str  # or "refused" or "unbuilt"
    reason: str = ""
    forecast: str = ""  # what a dry run says
    error: float = 0.0  # the largest, in logprob
    computed: float = 0.0  # the share of the prompts' tokens that went through the model


def survey(model_type, folder):
    try:
        reference = save_any(model_type, folder)
    except DoesNotBuild as error:
        return Outcome("unbuilt", str(error))
    try:
        forecast = forecast_route(Checkpoint(ModelOptions(str(folder)))).name
    except Refusal:
        forecast = "refused"
    cache = {"dtype": "float32", "page_size": 4} if forecast in ("built_in", "general") else {}
    try:
        engine = open_engine(folder, hardware={"threads": 1}, scheduler={"chunk_tokens": 23}, cache=cache)
    except Refusal as refusal:
        return Outcome("refused", str(refusal), forecast)
    error = _largest_error(engine, reference)
    return Outcome(*route_of(engine.model), forecast, error, engine.prefill_tokens / sum(map(len, PROMPTS)))


@torch.inference_mode()
def _largest_error(engine, reference):
    errors, reference = [], reference.get_submodule(LANGUAGE_MODELS.get(reference.config.model_type, ""))
    for prompt, (sample,) in zip(PROMPTS, generate(engine, PROMPTS, TOKENS), strict=True):
        assert len(sample.generated) == TOKENS, sample.error
        logits = reference(input_ids=torch.tensor([prompt + sample.generated[:-1]]), use_cache=False).logits
        for output, logprobs in zip(sample.outputs, logits[0, -TOKENS:].log_softmax(-1), strict=True):
            errors += [logprobs.max() - logprobs[output.token]]
            errors += [abs(logprobs[token] - logprob) for token, logprob in output.top]
    return torch.stack(errors).max().item()


if __name__ == "__main__":
    counts = {"Text": Counter(), "Image-text": Counter()}
    for routes, model_types in zip(counts.values(), (TEXT_TYPES, IMAGE_TEXT_TYPES), strict=True):
        for model_type in model_types:
            with TemporaryDirectory() as folder:
                outcome = survey(model_type, folder)
            routes[outcome.route] += 1
            print(model_type, outcome.route, outcome.reason.partition("\n")[0], sep="\t", flush=True)
    for kind, routes in counts.items():
        print(f"{kind} types:", ", ".join(f"{count} {route}" for route, count in routes.most_common()))
