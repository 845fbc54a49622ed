"""The task that continues each prompt."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Literal

import pyarrow as pa

from pipeline.core.compatibility import CALLS_COLUMN, JSON_WHITESPACE
from pipeline.engine.params import GenerateParams, Params, Prompt
from pipeline.engine.request_group import RequestOutput
from pipeline.engine.speculative.setup import check_speculation
from pipeline.errors import Refusal
from pipeline.prompts.builder import Prompts
from pipeline.prompts.chat.reasoning_formats import THINK
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tasks.constraints.grammar_cache import GrammarCache
from pipeline.tasks.decoding.generation import REASONING, TOOL_CALLS, Generation, GenerationSpec
from pipeline.tasks.task import Requests, Sample, Task, TaskConfig, TaskSpec

DECODE_SECONDS = pa.field("decode_seconds", pa.float32())
BYTES_PER_TOKEN = 8


class Generate(Task):
    failure = MappingProxyType({"finish_reason": "error", "num_generated_tokens": 0})

    def __init__(self, config: TaskConfig) -> None:
        options, checkpoint, notes = config.options, config.checkpoint, list[str]()
        check_speculation(options, checkpoint)
        has_lines = config.input_kind == "request lines"
        reads_calls = has_lines or (config.chat.may_call and _is_name_free(TOOL_CALLS, config, notes))
        sampling = replace(options.sampling, json_whitespace=_json_whitespace(config))
        grammars = GrammarCache(checkpoint, sampling.json_whitespace or "natural", options.hardware.threads)
        self.generation = Generation(sampling, checkpoint, config.columns, config.chat, reads_calls, grammars)
        fields = [field for field in self.generation.fields if _is_stored(field, config, notes)]
        # The first release wrote compact JSON, and its fingerprint had no such entry.
        identity = {"sampling.json_whitespace": "natural"} if sampling.json_whitespace == "natural" else {}
        is_constrained = sampling.json_schema or sampling.regex or sampling.processors
        forces_tokens = options.prompt.tool_choice not in ("auto", "none") or sampling.max_reasoning_tokens is not None
        longest = min(sampling.max_tokens, checkpoint.architecture.context_length)
        spec = TaskSpec(
            fields=(*fields, DECODE_SECONDS),
            answer_column="parsed" if sampling.json_schema else "generated_text",
            reply_column="generated_tokens",
            # Rows under a constraint get no draft tokens.
            option_groups=("sampling",) if is_constrained or forces_tokens else ("sampling", "speculation"),
            samples=sampling.n,
            requests=sampling.n,
            answer_tokens=sampling.max_tokens,
            answer_bytes=longest * BYTES_PER_TOKEN * (1 + (sampling.logprobs or 0)),
            openai_body="chat" if options.prompt.chat else "text",
            identity=config.identity(identity | self.generation.identity),
            notes=tuple(notes),
        )
        super().__init__(config, spec)

    def cells(self, prompts: Prompts) -> Sequence[str]:
        return [*self.generation.columns, *prompts.settings_columns]

    def requests(self, prompt: Prompt, row: Cells, prompts: Prompts, noise_key: str) -> tuple[Requests, GenerationSpec]:
        spec = self.generation.spec_for(row, prompt.tokens, prompts.settings(row))
        return [generation_request(prompt, spec, noise_key)], spec

    def read(self, output: RequestOutput, state: GenerationSpec) -> list[Sample]:
        return [self.generation.values(state, request) for request in output.samples]

    def usage(self, output: RequestOutput, state: object) -> dict[str, int]:
        generated = sum(len(request.generated) for request in output.samples)
        return super().usage(output, state) | {"generated_tokens": generated}

    def history(self, prompt: list[int], reply: list[int], row: Cells, prompts: Prompts) -> list[int]:
        spec = self.generation.spec_for(row, prompt, prompts.settings(row))
        return [*(spec.amended_prompt or prompt), *spec.output.parser.reply(reply)]


def generation_request(prompt: Prompt, spec: GenerationSpec, noise_key: str) -> tuple[Prompt, Params]:
    if spec.amended_prompt:
        prompt = Prompt(spec.amended_prompt, prompt.media, prompt.adapter)
    return prompt, GenerateParams(spec.sampling, spec.output.stop_conditions, noise_key, spec.constraints)


def _json_whitespace(config: TaskConfig) -> Literal["natural", "compact"] | None:
    """`sampling.json_whitespace`, whose default depends on the release that began the folder."""
    sampling, has_lines = config.options.sampling, config.input_kind == "request lines"
    if sampling.json_schema or sampling.json_schema_column or has_lines or config.chat.may_call:
        return sampling.json_whitespace or ("natural" if config.dataset.behaviour.has(JSON_WHITESPACE) else "compact")
    if sampling.json_whitespace:
        raise Refusal("sampling.json_whitespace needs sampling.json_schema, a column of schemas, or tools.")
    return None


def _is_stored(field: pa.Field, config: TaskConfig, notes: list[str]) -> bool:
    """False for a column that the first release did not add to this job, if adding it would break the job."""
    format = config.chat.template.reasoning_format if field == REASONING else None
    if format and format.tag != THINK.tag and config.options.sampling.reasoning is None:
        return _is_name_free(field, config, notes)
    if field == TOOL_CALLS and config.input_kind == "request lines":
        return config.dataset.behaviour.has(CALLS_COLUMN) and _is_name_free(field, config, notes)
    return True


def _is_name_free(field: pa.Field, config: TaskConfig, notes: list[str]) -> bool:
    return config.options.sampling.max_reasoning_tokens is not None or config.is_name_free(field, notes)
