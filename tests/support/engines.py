import random

from pipeline.config.validate import validate
from pipeline.engine.assemble import assemble_engine, open_model
from pipeline.engine.request import Ending
from pipeline.options import SamplingOptions

COLD = {"cache": {"enabled": False}, "scheduler": {"max_running": 1, "merge_duplicates": False}}


def merged(*settings):
    """Option groups, where the later ones win key by key."""
    names = {name for groups in settings for name in groups}
    return {name: {key: value for groups in settings for key, value in groups.get(name, {}).items()} for name in names}


def open_engine(path, **groups):
    options = validate(merged({"model": {"path": str(path)}, "hardware": {"backend": "cpu"}}, groups))
    return assemble_engine(*open_model(options), options)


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
