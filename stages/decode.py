import pkgutil
from dataclasses import replace
from typing import Any

import pyarrow as pa

from pipeline.answers.generation import Generation, Plan
from pipeline.compatibility import JSON_WHITESPACE
from pipeline.dag.graph import Graph, Node
from pipeline.engine.assemble import check_speculation
from pipeline.engine.engine import Answer
from pipeline.errors import Refusal
from pipeline.job import Job
from pipeline.model_step import Reply
from pipeline.openai.requests import is_request_file
from pipeline.options import SamplingOptions
from pipeline.prompts.built import Cells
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
        if not (sampling.json_schema or sampling.regex or sampling.processors):
            step.groups_used.add("speculation")  # rows under a constraint are never guessed for
        self.generation = Generation(self._with_whitespace(sampling), checkpoint, step.columns)
        self.columns, self.samples_of_each = self.generation.columns, sampling.n
        self.job.facts |= step.facts(self.generation.identity)
        self.answer = step.column("parsed" if sampling.json_schema else "generated_text")
        step.groups_used.add("sampling")
        step.reply = Reply(step.column("generated_tokens"), self._reply, self.generation.columns)
        step.answer_tokens = sampling.max_tokens
        tokens = min(sampling.max_tokens, checkpoint.architecture.context_length)
        step.answer_bytes = tokens * BYTES_PER_TOKEN * (1 + (sampling.logprobs or 0))
        is_speech = bool(checkpoint.family and checkpoint.family.speech)
        return [*self.generation.fields, *[LANGUAGE] * is_speech, DECODE_SECONDS]

    def ask(self, handle: int, row: dict[str, Any], prompt: pa.Scalar, key: str) -> Plan:
        plan = self.generation.plan(row, prompt.values.to_numpy())
        self.step.host.engine.generate(handle, plan.sampling, plan.ending, key, plan.steering, bool(self.step.follows))
        return plan

    def read(self, answer: Answer, asked: Plan) -> list[Sample]:
        return [self.generation.values(asked, each) | {"spoken_language": answer.language} for each in answer.samples]

    def _with_whitespace(self, sampling: SamplingOptions) -> SamplingOptions:
        """Settles `json_whitespace`, whose default depends on the release that began the folder."""
        step, whitespace = self.step, sampling.json_whitespace
        if not (sampling.json_schema or sampling.json_schema_column or step.takes_requests):
            if whitespace:
                raise Refusal("sampling.json_whitespace needs sampling.json_schema or sampling.json_schema_column.")
            return sampling
        whitespace = whitespace or ("natural" if self.job.dataset.behaviour.has(JSON_WHITESPACE) else "compact")
        if whitespace == "natural":  # the first release wrote compact JSON, and had no such fact
            self.job.facts |= step.facts({"sampling.json_whitespace": whitespace})
        return replace(sampling, json_whitespace=whitespace)

    def _reply(self, tokens: list[int], row: Cells, prompt: list[int]) -> list[int]:
        return self.generation.plan(row, prompt).reading.reply(tokens)
