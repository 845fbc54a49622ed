"""Holds our answers against transformers in float32: parity at full precision, and what rounding costs."""

import copy
import tempfile
from array import array
from itertools import product, takewhile
from typing import Any

import torch
from transformers import AutoModelForCausalLM, DynamicCache

import pipeline
from benchmarks.workloads import Workload, argument_parser, chosen_workloads
from pipeline.backends.protocols import Activations, Batch
from pipeline.backends.select import open_backend
from pipeline.core.options import HardwareOptions, ModelOptions, Options, PromptOptions
from pipeline.core.step import PendingOutputs, Step
from pipeline.models.decoder import Decoder
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.builder import PromptBuilder

PRECISIONS = ("full", "int16", "int8", "int4")


class Reference:
    """transformers, with the prefix of all the prompts computed once."""

    def __init__(self, model: Any, prompts: list[list[int]]) -> None:
        self._model = model
        columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
        self._shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        self._cache = DynamicCache(config=model.config)
        if self._shared:
            model(torch.tensor([self._shared]), cache=self._cache, logits_to_keep=1)

    def logprobs(self, prompt: list[int], answer: list[int]) -> torch.Tensor:
        ids = torch.tensor([prompt[len(self._shared) :] + answer[:-1]])
        output = self._model(ids, cache=copy.deepcopy(self._cache), logits_to_keep=len(answer))
        return torch.log_softmax(output.logits[0], -1)


class RecordingDecoder(Decoder):
    """Keeps a step's logprobs, and samples nothing."""

    def _submit(self, batch: Batch, x: Activations | None) -> PendingOutputs:
        assert x is not None
        ops = self.backend.ops
        self.logprobs = ops.to_torch(ops.linear(x, self.head, self.final_norm)).log_softmax(-1)
        return list


class Replayer:
    """Our whole distribution at each position of a given answer."""

    def __init__(self, checkpoint: Checkpoint, precision: Any) -> None:
        options = Options(model=ModelOptions(precision=precision), hardware=HardwareOptions(backend="cpu"))
        backend = open_backend(options, checkpoint.architecture.attentions)
        self._model = RecordingDecoder(checkpoint.architecture, checkpoint.weights, backend)
        self._length = -(-checkpoint.architecture.context_length // 16) * 16
        self._model.allocate_cache(self._length)

    def logprobs(self, prompt: list[int], answer: list[int]) -> torch.Tensor:
        tokens = array("i", prompt + answer[:-1])
        places = array("i", range(len(tokens)))
        starts, one_page = array("i", [0] * len(tokens)), array("i", [0])
        self._model.run(
            Step(self._length, tokens, places, places, starts, one_page, logits_indexes=places[len(prompt) - 1 :])
        )
        return self._model.logprobs


def answers(workload: Workload, checkpoint: Checkpoint) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        settings = [f"model={checkpoint.name}", "sampling.logprobs=0", f"output.path={folder}"]
        result = pipeline.run(overrides=workload.overrides() + settings)
        return result.table.to_pylist(), result.metrics


def print_parity(workload: Workload, checkpoint: Checkpoint, model: Any) -> None:
    prompts, (rows, metrics) = workload.prompts(checkpoint.tokenizer), answers(workload, checkpoint)
    builder = PromptBuilder(PromptOptions(), checkpoint, ["messages"])
    same_ids = [builder.build(row).ids for row in rows] == prompts
    reference, errors, gaps = Reference(model, prompts), [], []
    for prompt, row in zip(prompts, rows, strict=True):
        logprobs = reference.logprobs(prompt, row["generated_tokens"])
        chosen = logprobs[range(len(logprobs)), row["generated_tokens"]]
        errors.append((chosen - torch.tensor(row["logprobs"])).abs())
        gaps.append(logprobs.max(-1).values - chosen)
    error, gap = torch.cat(errors), torch.cat(gaps)
    print(
        f"| {workload.name} | {'identical' if same_ids else 'DIFFERENT'} | {error.mean():.5f} | {error.max():.4f} "
        f"| {gap.count_nonzero()} of {len(gap):,}, by at most {gap.max():.4f} "
        f"| {metrics['prefill_tokens']:,} of {metrics['prefill_tokens_optimal']:,} |",
        flush=True,
    )


def print_rounding(workload: Workload, checkpoint: Checkpoint, model: Any, quantised: list[str]) -> None:
    prompts, (rows, _) = workload.prompts(checkpoint.tokenizer), answers(workload, checkpoint)
    reference = Reference(model, prompts)
    replayers = {precision: Replayer(checkpoint, precision) for precision in PRECISIONS}
    for name, precision in product(quantised, ("full", "int8")):
        replayers[f"{name}, {precision}"] = Replayer(Checkpoint(ModelOptions(name)), precision)
    figures: dict[str, list[torch.Tensor]] = {label: [] for label in replayers}
    for prompt, row in zip(prompts, rows, strict=True):
        true = reference.logprobs(prompt, row["generated_tokens"])
        for label, replayer in replayers.items():
            ours = replayer.logprobs(prompt, row["generated_tokens"])
            divergence = (true.exp() * (true - ours)).sum(-1)
            figures[label].append(torch.stack([divergence, (true.argmax(-1) == ours.argmax(-1)).float()]))
    print(f"\n| On {workload.name} | Mean KL from float32 | Same first choice |\n|---|--:|--:|")
    for label, parts in figures.items():
        print("| {} | {:.2g} | {:.1%} |".format(label, *torch.cat(parts, 1).mean(1).tolist()))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--quantised", nargs="+", default=[], metavar="MODEL", help="quantised copies of the model")
    arguments = parser.parse_args()
    workloads, checkpoint = chosen_workloads(arguments), Checkpoint(ModelOptions(arguments.model))
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    print("| | Prompt ids | Mean logprob error | Largest | Not the first choice | Prefill tokens, of the fewest |")
    print("|---|---|--:|--:|--:|--:|")
    with torch.no_grad():
        for workload in workloads:
            print_parity(workload, checkpoint, model)
        longest = max(workloads, key=lambda workload: workload.tokens_to_generate)
        print_rounding(longest, checkpoint, model, arguments.quantised)


if __name__ == "__main__":
    main()
