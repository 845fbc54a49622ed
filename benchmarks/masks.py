"""The host's time for a step's masks, up to their upload, against llguidance's own for the same masks.

Rows walk their schemas at random, and start again when they end. A twin of each row's matcher, compiled apart so that
it shares no cache, is filled by as many threads. Each side fills an array that it reuses. No weights are read.
"""

import argparse
import json
import time
from itertools import count as numbers
from pathlib import Path

import numpy as np
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par
from transformers import AutoConfig

from benchmarks.workloads import MODEL, SCRATCH, count
from pipeline.backends.draws import draws_of
from pipeline.core.masks import unpacked
from pipeline.core.options import ModelOptions, SamplingOptions
from pipeline.core.step import Step, TokenOutput
from pipeline.engine.constrained_request import ConstrainedRequest
from pipeline.engine.constraints import Constraints
from pipeline.engine.params import Prompt, StopConditions
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.loading.gguf.header import read_header
from pipeline.models.loading.gguf.tokenizer import tokenizer_of
from pipeline.prompts.tokenizing.vocabulary import Vocabulary
from pipeline.tasks.constraints.grammar import Compiler, Grammar
from pipeline.tasks.constraints.schema.loading import Unenforceable

CLOSING_CHANCE = 0.15  # of a quote, where one is allowed. Otherwise a random string would never end


class Row:
    """A request under a schema, and a bare matcher that follows it."""

    def __init__(self, pair: tuple[Grammar, ...], stop: StopConditions) -> None:
        grammar, twin = pair
        self.request = ConstrainedRequest(Prompt([0]), SamplingOptions(max_tokens=256), stop)
        self.request.start(Constraints(grammar))
        self.twin = twin.start.deep_copy()
        self.follow([], self.request.generated)

    def follow(self, sampled: list[int], forced: list[int]) -> None:
        """Make the calls that the request made, since they do some of the work of the next mask."""
        self.twin.consume_tokens(sampled)
        self.twin.compute_ff_tokens()
        if forced:
            self.twin.consume_tokens(forced)


def checkpoint_of(model: str) -> Checkpoint:
    """A GGUF file may hold only a vocabulary, as those in llama.cpp's source do."""
    if model.endswith(".gguf"):
        metadata, folder = read_header(Path(model)).metadata, SCRATCH / f"masks-{Path(model).stem}"
        (tokenizer := tokenizer_of(metadata)).save_pretrained(folder)
        sizes = {"vocab_size": len(metadata["tokenizer.ggml.tokens"]), "eos_token_id": tokenizer.eos_token_id}
        AutoConfig.for_model("llama", **sizes).save_pretrained(model := str(folder))
    return Checkpoint(ModelOptions(model))


def compiled(checkpoint: Checkpoint, vocabulary: Vocabulary, schemas: list[str]) -> list[Grammar]:
    compiler, grammars = Compiler(checkpoint, vocabulary), []
    for schema in schemas:
        try:
            grammars.append(compiler.schema(schema, "natural", "", lambda warning: None))
        except Unenforceable:
            continue
    return grammars


def measure(model: str, schemas: list[str], num_rows: int, steps: int) -> str:
    """A line of the table."""
    checkpoint = checkpoint_of(model)
    vocabulary, size = Vocabulary(checkpoint.tokenizer.backend_tokenizer), checkpoint.architecture.vocabulary_size
    pairs = list(zip(*(compiled(checkpoint, vocabulary, schemas) for _ in range(2)), strict=True))
    stop, noise, turns = StopConditions(2**20, checkpoint.end_tokens), np.random.default_rng(0), numbers()
    pairs = [pair for pair in pairs if not Row(pair, stop).request.finish_reason]  # some schemas leave no choice
    quote, executor = vocabulary.encode('"')[-1], pairs[0][1].filler.executor
    theirs, ours = (allocate_token_bitmask(num_rows, size) for _ in range(2))

    def fill_theirs() -> None:
        fill_next_token_bitmask_par(executor, twins, theirs)

    def fill_ours() -> None:
        sampling = [request.sampling_metadata(len(request.tokens) - 1) for request in requests]
        draws_of(Step(1, sampling=sampling), size, lambda shape: ours)  # as torch reuses pinned memory

    rows, seconds = list[Row](), {fill_theirs: 0.0, fill_ours: 0.0}
    for step in range(steps):
        rows = [row for row in rows if not row.request.finish_reason]
        rows += [Row(pairs[next(turns) % len(pairs)], stop) for _ in range(num_rows - len(rows))]
        twins, requests = [(row.twin, index) for index, row in enumerate(rows)], [row.request for row in rows]
        for request in requests:
            request.output_placeholders.append(~0)
        for fill in [fill_theirs, fill_ours][:: (-1) ** step]:
            start = time.perf_counter()
            fill()
            seconds[fill] += time.perf_counter() - start
        if (theirs & ~ours).any():  # ours are wider where jump-forward decoding holds tokens back
            raise SystemExit("The masks differ from llguidance's.")
        for row, mask in zip(rows, ours, strict=True):
            allowed, known = unpacked(mask.tobytes(), size), len(row.request.tokens)
            closes = allowed[quote] and noise.random() < CLOSING_CHANCE
            row.request.add_output(TokenOutput(quote if closes else int(noise.choice(np.flatnonzero(allowed)))))
            row.follow(row.request.tokens[known : known + 1], row.request.tokens[known + 1 :])
    own, whole = (1000 * total / steps for total in seconds.values())
    return f"| {Path(model).name} | {size} | {len(pairs)} | {own:.1f} | {whole:.1f} | {whole / own:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("schemas", type=Path, help="JSON Lines, each with the text of a JSON `schema`")
    parser.add_argument("models", nargs="*", default=[MODEL], help="only their configs and tokenizers are read")
    parser.add_argument("--schemas", type=count, dest="most", metavar="N", help="only the first schemas")
    parser.add_argument("--rows", type=count, default=1024)
    parser.add_argument("--steps", type=count, default=40)
    arguments = parser.parse_args()
    schemas = [json.loads(line)["schema"] for line in arguments.schemas.read_text().splitlines()[: arguments.most]]
    print("| Tokenizer | Tokens | Schemas | llguidance, ms | Prefold, ms | Ratio |")
    print("|---" * 6 + "|")
    for model in arguments.models:
        print(measure(model, schemas, arguments.rows, arguments.steps), flush=True)


if __name__ == "__main__":
    main()
