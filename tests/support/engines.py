import random

from pipeline.backends.select import open_backend
from pipeline.config.validate import validate
from pipeline.engine.assemble import assemble_engine
from pipeline.engine.request import Ending
from pipeline.models.checkpoint import Checkpoint
from pipeline.options import SamplingOptions

COLD = {"cache": {"enabled": False}, "scheduler": {"max_running": 1, "merge_duplicates": False}}


def open_engine(path, **groups):
    options = validate(groups | {"model": {"path": str(path)} | groups.get("model", {})})
    return assemble_engine(Checkpoint(options.model), open_backend(options), options)


def generate(engine, prompts, max_tokens=8, keys=None, **sampling):
    """Each prompt's samples. `max_tokens` may be a list, and `keys` names the rows for the sampling noise."""
    handles = [engine.submit(list(prompt)) for prompt in prompts]
    for index, handle in enumerate(handles):
        limit = max_tokens[index] if isinstance(max_tokens, list) else max_tokens
        settings = SamplingOptions(max_tokens=limit, **{"logprobs": 2} | sampling)
        engine.generate(handle, settings, Ending(10_000), str(keys[index] if keys else index))
    answers = {}
    while engine.busy:
        answers |= {answer.handle: answer.samples for answer in engine.step()}
    return [answers[handle] for handle in handles]


def bits(rows):
    return [[sample.error or sample.choices for sample in samples] for samples in rows]


def random_tokens(count, seed):
    return random.Random(seed).choices(range(256), k=count)


def branching_prompts(count, seed):
    """Prompts that share prefixes of every length."""
    rng = random.Random(seed)
    prompts = [random_tokens(70, seed)]
    while len(prompts) < count:
        parent = rng.choice(prompts)
        prompts.append(parent[: rng.randint(1, 90)] + rng.choices(range(256), k=rng.randint(0, 30)))
    return prompts


def held_pages(engine):
    engine.scheduler.cache.evict_all()
    return engine.scheduler.pool.pages - engine.scheduler.pool.free_pages
