import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from pipeline.core.compatibility import CALLS_COLUMN, JSON_WHITESPACE
from pipeline.core.options import PromptOptions, SamplingOptions
from pipeline.dag.graph import Graph, Node
from pipeline.engine.assemble import check_speculation
from pipeline.engine.engine import Answer
from pipeline.errors import Refusal
from pipeline.openai.requests import is_request_file
from pipeline.plan.job import Job
from pipeline.plan.task import Reply
from pipeline.prompts.built import Cells
from pipeline.prompts.chat import CHAT_OPTIONS
from pipeline.prompts.thought_formats import THINK
from pipeline.tasks.generation import REASONING, TOOL_CALLS, Generation, Plan
from stages.answering import Answering, Sample

DECODE_SECONDS = pa.field("decode_seconds", pa.float32())
LANGUAGE = pa.field("spoken_language", pa.string())
BYTES_PER_TOKEN = 8


class Decode(Answering):
    """Continues each prompt."""

    failure = {"finish_reason": "error", "num_generated_tokens": 0}  # noqa: RUF012

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """The lines of an OpenAI batch file say for themselves what is to be asked."""
        has_prompt = any("prompt" in each.settings for each in (node, *graph.before(node)))
        if is_request_file(job.dataset.schema, job.options.prompt) and not has_prompt:
            node = replace(node, target=pkgutil.resolve_name("stages.respond.Respond"))
        return super().expand(node, graph, job)

    def prepare(self) -> list[pa.Field]:
        step, sampling, checkpoint = self.step, self.step.options.sampling, self.step.checkpoint
        check_speculation(step.options, checkpoint)
        is_steered = sampling.json_schema or sampling.regex or sampling.processors
        forces_calls = step.options.prompt.tool_choice not in ("auto", "none")
        if not (is_steered or forces_calls or sampling.max_reasoning_tokens is not None):
            step.groups_used.add("speculation")  # rows under a constraint are never guessed for
        reads_calls = step.takes_requests or (step.chat.may_call and self._has_room_for(TOOL_CALLS))
        sampling = self._with_whitespace(sampling)
        self.generation = Generation(sampling, checkpoint, step.columns, step.chat, reads_calls)
        self.samples_of_each = sampling.n
        self.job.facts |= step.facts(self.generation.identity)
        self.answer = step.column("parsed" if sampling.json_schema else "generated_text")
        step.groups_used.add("sampling")
        step.reply = Reply(step.column("generated_tokens"), self._reply, self.generation.columns)
        step.answer_tokens = sampling.max_tokens
        tokens = min(sampling.max_tokens, checkpoint.architecture.context_length)
        step.answer_bytes = tokens * BYTES_PER_TOKEN * (1 + (sampling.logprobs or 0))
        is_speech = bool(checkpoint.family and checkpoint.family.speech)
        return [*filter(self._is_stored, self.generation.fields), *[LANGUAGE] * is_speech, DECODE_SECONDS]

    @property
    def columns(self) -> Sequence[str]:
        return [*self.generation.columns, *self.step.prompts.settings_columns]

    def ask(self, handle: int, row: dict[str, Any], prompt: pa.Scalar, key: str) -> Plan:
        step, engine = self.step, self.step.host.engine
        plan = self.generation.plan(row, prompt.values.to_numpy(), settings=step.prompts.settings(row))
        if plan.amended_prompt:
            engine.amend(handle, plan.amended_prompt)
        engine.generate(handle, plan.sampling, plan.ending, key, plan.constraints, bool(step.follows))
        return plan

    def read(self, answer: Answer, asked: Plan) -> list[Sample]:
        return [self.generation.values(asked, each) | {"spoken_language": answer.language} for each in answer.samples]

    def _with_whitespace(self, sampling: SamplingOptions) -> SamplingOptions:
        """Settles `json_whitespace`, whose default depends on the release that began the folder."""
        step, whitespace = self.step, sampling.json_whitespace
        if not (sampling.json_schema or sampling.json_schema_column or step.takes_requests or step.chat.may_call):
            if whitespace:
                raise Refusal("sampling.json_whitespace needs sampling.json_schema, a column of schemas, or tools.")
            return sampling
        whitespace = whitespace or ("natural" if self.job.dataset.behaviour.has(JSON_WHITESPACE) else "compact")
        if whitespace == "natural":  # the first release wrote compact JSON, and had no such fact
            self.job.facts |= step.facts({"sampling.json_whitespace": whitespace})
        return replace(sampling, json_whitespace=whitespace)

    def _is_stored(self, field: pa.Field) -> bool:
        """False for a column that the first release did not add to this job, if adding it would break the job."""
        format = self.step.chat.template.thought_format if field == REASONING else None
        if format and format.tag != THINK.tag and self.step.options.sampling.reasoning is None:
            return self._has_room_for(field)
        if field == TOOL_CALLS and self.step.takes_requests:
            return self.job.dataset.behaviour.has(CALLS_COLUMN) and self._has_room_for(field)
        return True

    def _has_room_for(self, field: pa.Field) -> bool:
        """A job with a new option is no released program's, so there a clash of names is left to be refused."""
        prompt, sampling, output = self.step.options.prompt, self.step.options.sampling, self.job.options.output
        name = (output.prefix or "") + self.step.column(field.name)
        kept = self.job.dataset.schema.names if output.keep is None else output.keep
        is_new = any(getattr(prompt, key) != getattr(PromptOptions(), key) for key in CHAT_OPTIONS)
        if is_new or sampling.max_reasoning_tokens is not None or name.casefold() not in map(str.casefold, kept):
            return True
        self.job.notes.append(
            f"The input has a column {name!r}, so the model's is left out. Set output.prefix for both."
        )
        return False

    def _reply(self, tokens: list[int], row: Cells, prompt: list[int]) -> list[int]:
        plan = self.generation.plan(row, prompt, settings=self.step.prompts.settings(row))
        return [*(plan.amended_prompt or prompt), *plan.reading.reply(tokens)]
