import random

from pipeline.config.validate import validate
from pipeline.core.masks import packed
from pipeline.core.options import SamplingOptions
from pipeline.core.step import TokenOutput
from pipeline.engine.assemble import assemble_engine
from pipeline.engine.constraints import UNCONSTRAINED
from pipeline.engine.model_loader import open_model
from pipeline.engine.params import (
    ChooseParams,
    EmbedParams,
    GenerateParams,
    Prompt,
    ScoreParams,
    SearchParams,
    StopConditions,
    WalkParams,
)

NO_STOP = StopConditions(10_000)
PARAMS = {
    "choose": ChooseParams,
    "search": SearchParams,
    "walk": WalkParams,
    "score": ScoreParams,
    "embed": EmbedParams,
}
COLD = {"cache": {"enabled": False}, "scheduler": {"max_running": 1, "merge_duplicates": False}}


def merged(*settings):
    """Option groups, where the later ones win key by key."""
    names = {name for groups in settings for name in groups}
    return {name: {key: value for groups in settings for key, value in groups.get(name, {}).items()} for name in names}


def open_engine(path, **groups):
    options = validate(merged({"model": {"path": str(path)}, "hardware": {"backend": "cpu"}}, groups))
    return assemble_engine(*open_model(options), options)


def outputs(engine, prompts, params):
    """Each prompt's output. `params` is a list with an entry for each prompt, or the same for all."""
    asked = params if isinstance(params, list) else [params] * len(prompts)
    ids = [engine.add_request(Prompt(prompt), entry) for prompt, entry in zip(prompts, asked, strict=True)]
    found = {}
    while engine.busy:
        found |= {output.request_id: output for output in engine.step()}
    return [found[request_id] for request_id in ids]


def add_generate(engine, tokens, *params, media=(), **named):
    """Queue a row to generate from, with the fields of `GenerateParams`. Returns its request id."""
    return engine.add_request(Prompt(tokens, media), GenerateParams(*params, **named))


def generate(engine, prompts, max_tokens=8, keys=None, constraints=UNCONSTRAINED, ending=NO_STOP, **sampling):
    """Each prompt's samples. `max_tokens` may be a list, and `keys` names the rows for the sampling noise."""
    params = []
    for index in range(len(prompts)):
        limit = max_tokens[index] if isinstance(max_tokens, list) else max_tokens
        settings = SamplingOptions(max_tokens=limit, **{"logprobs": 2} | sampling)
        params.append(GenerateParams(settings, ending, str(keys[index] if keys else index), constraints))
    return [output.samples for output in outputs(engine, prompts, params)]


def results(engine, question, prompts, *arguments):
    """Each prompt's result for the question `choose`, `search`, `walk`, `score` or `embed`, or else its error."""
    found = outputs(engine, prompts, PARAMS[question](*arguments))
    return [
        output.samples[0].error or (output.picked if question in ("search", "walk") else output.values)
        for output in found
    ]


class Script:
    """A constraint. Each entry is a list of forced tokens, a set of allowed ones, or an error. Then it is free."""

    def __init__(self, entries, vocabulary):
        self._entries, self._vocabulary = list(entries), vocabulary

    def allowed(self):
        if self._entries and isinstance(self._entries[0], Exception):
            raise self._entries[0]
        return packed(token in self._entries[0] for token in range(self._vocabulary)) if self._entries else b""

    def forced(self):
        tokens = []
        while self._entries and isinstance(self._entries[0], list):
            tokens += self._entries.pop(0)
        return tokens

    def accept(self, token):
        assert not self._entries or token in self._entries.pop(0)


def distinct_tokens(prompts):
    return len({tuple(prompt[: end + 1]) for prompt in prompts for end in range(len(prompt))})


def bits(rows):
    return [
        [sample.error or sample.outputs or [*map(TokenOutput, sample.generated)] for sample in samples]
        for samples in rows
    ]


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
    """The pages and state slots that are still held once everything is evicted."""
    cache = engine.cache
    cache.evict_all()
    pools = [cache.pool, *(part.pool for part in (cache.states, cache.windows) if part)]
    return sum(pool.pages - pool.free_pages for pool in pools)
