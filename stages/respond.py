from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa

from pipeline.core.options import SamplingOptions
from pipeline.dag.graph import Graph, is_a
from pipeline.engine.engine import Answer
from pipeline.errors import Refusal, RowError
from pipeline.openai.bodies import Bodies, unit
from pipeline.openai.keys import EMBEDDINGS, RESPONSES
from pipeline.openai.line import COLUMNS, Line, read_line
from pipeline.openai.requests import RequestPrompts
from pipeline.openai.settings import Adjustment, adjustment_of, chat_settings_of, in_terms_of, sampling_of
from pipeline.prompts.chat import ChatSettings
from pipeline.tasks.generation import Plan
from stages.answering import Sample
from stages.decode import Decode
from stages.embed import EMBEDDING
from stages.vote import Vote

RESPONSE = pa.field("response", pa.large_string())
BYTES_PER_NUMBER = 26  # of an embedding, in its column and as JSON
AS_ROWS = "Use dag=generate, or give a prompt.template to read the lines as ordinary rows."


@dataclass
class Asked:
    """A line, with a handle and a plan for each of its prompts. Embeddings have no plans."""

    line: Line
    handles: list[int]
    plans: list[Plan]
    answers: dict[int, Answer] = field(default_factory=dict)


class Respond(Decode):
    """Answers the request lines of an OpenAI batch file. A line is one row, however many choices or inputs it has."""

    needs_logits = False  # the lines may all ask for embeddings

    @property
    def columns(self) -> Sequence[str]:
        return COLUMNS

    def prepare(self) -> list[pa.Field]:
        self._refuse_what_cannot_apply()
        step, fields = self.step, super().prepare()
        self.samples_of_each = 1
        step.groups_used.add("embed.pooling")
        step.answer_bytes *= 1 + step.options.sampling.n
        step.answer_bytes += BYTES_PER_NUMBER * step.checkpoint.architecture.hidden_size
        self._bodies = Bodies(step.checkpoint)
        self._asked: dict[int, Asked] = {}  # by each of its handles
        return [*fields, EMBEDDING, RESPONSE]

    def ask(self, handle: int, row: dict[str, Any], prompt: pa.Scalar, key: str) -> Any:
        step, engine, line = self.step, self.step.host.engine, read_line(row)
        assert isinstance(step.prompts, RequestPrompts)
        prompts = [prompt.values.to_numpy(), *step.prompts.further(line, len(prompt))]
        size = step.checkpoint.architecture.hidden_size
        if line.body.get("dimensions", size) != size:
            raise RowError(f"body.dimensions should be {size}, the size of the model's embeddings")
        plans = [] if line.url == EMBEDDINGS else self._plans(line, prompts)

        asked = Asked(
            line, [handle, *(engine.submit(ids, (), engine.adapter_of(handle)) for ids in prompts[1:])], plans
        )
        for index, each in enumerate(asked.handles):
            self._asked[each] = asked
            step.host.deliver(each, self._inbox)
            if plans:
                # Never by the row's position. A seed draws as it would for the first row of an ordinary job.
                noise_key = f"{self.name}/0" if "seed" in line.body else f"{self.name}/{line.custom_id}/{index}"
                if amended := plans[index].amended_prompt:
                    engine.amend(each, amended)
                engine.generate(each, plans[index].sampling, plans[index].ending, noise_key, plans[index].constraints)
            else:
                engine.embed(each, step.options.embed.pooling)
        return asked

    def read(self, answer: Answer, asked: Any) -> list[Sample]:
        answers = [asked.answers[handle] for handle in asked.handles]
        requests = [request for each in answers for request in each.samples]
        prompt_tokens = sum(each.samples[0].prompt_length for each in answers)
        if error := next((request.error for request in requests if request.error), None):
            row = self.failure | {"error": error}
        elif asked.plans:
            row = self._completed(asked, answers, prompt_tokens)
        else:
            states, as_base64 = (
                [each.values or [] for each in answers],
                asked.line.body.get("encoding_format") == "base64",
            )
            row = {"embedding": unit(states[0]), "response": self._bodies.embeddings(states, prompt_tokens, as_base64)}

        # What the row's own columns do not show.
        further = [(each.samples[0], each.borrowed) for each in answers[1:]]
        self.job.metrics.add(
            input_tokens=sum(first.prompt_length for first, _ in further),
            cached_tokens=sum(
                first.prompt_length if borrowed else first.cached_tokens or 0 for first, borrowed in further
            ),
            generated_tokens=sum(len(request.generated) for request in requests) - row.get("num_generated_tokens", 0),
        )
        return [row]

    def _collect(self) -> list[tuple[pa.RecordBatch, Sample]]:
        """A line's first answer stands for it, and is held back until the others are there."""
        whole = []
        for answer in self._inbox:
            asked = self._asked.pop(answer.handle)
            asked.answers[answer.handle] = answer
            if len(asked.answers) == len(asked.handles):
                whole.append(asked.answers[asked.handles[0]])
        self._inbox[:] = whole
        return super()._collect()

    def _plans(self, line: Line, prompts: list[Any]) -> list[Plan]:
        if fault := self.step.checkpoint.head_fault:
            raise RowError(fault)
        sampling = sampling_of(line, self.step.options.sampling)
        settings = chat_settings_of(line, self.step.chat)
        adjustment = adjustment_of(line, self.step.checkpoint.architecture.vocabulary_size)
        try:
            return [self._plan(ids, settings, sampling, adjustment) for ids in prompts]
        except RowError as error:
            raise RowError(in_terms_of(line, str(error))) from None

    def _plan(self, ids: Any, settings: ChatSettings, sampling: SamplingOptions, adjustment: Adjustment | None) -> Plan:
        plan = self.generation.plan({}, ids, sampling, settings)
        if not adjustment:
            return plan
        return self.generation.with_processor(plan, replace(adjustment, prompt_length=len(plan.amended_prompt or ids)))

    def _completed(self, asked: Asked, answers: list[Answer], prompt_tokens: int) -> Sample:
        line, pairs = asked.line, zip(asked.plans, answers, strict=True)
        choices = [self.generation.values(plan, request) for plan, answer in pairs for request in answer.samples]
        if line.body.get("parallel_tool_calls") is False:
            choices = [choice | {"tool_calls": choice["tool_calls"] and choice["tool_calls"][:1]} for choice in choices]
        if line.url == RESPONSES:
            thought_tokens = asked.plans[0].reading.count_thought(choices[0]["generated_tokens"])
            response = self._bodies.response(line, choices[0], prompt_tokens, thought_tokens)
        else:
            response = self._bodies.completion(line.custom_id, choices, prompt_tokens, line.is_chat)
        errors = (in_terms_of(line, each["error"]) for each in choices if each["error"])  # as of JSON cut short
        return choices[0] | {"response": response, "error": next(errors, None)}

    def _refuse_what_cannot_apply(self) -> None:
        self.step.refuse_speech("answer request lines")
        if self.job.dataset.lineage:
            raise Refusal("A result does not keep request lines as typed. Use their file, or give a prompt.template.")
        for option, value in vars(self.step.options.sampling).items():
            if value and option.endswith("_column"):
                raise Refusal(f"sampling.{option} does not apply to request lines. Put the setting in their bodies.")
        for node in Graph(self.job.options.dag).nodes.values():
            if is_a(node, Vote) or node.settings.get("follows") == self.name:
                raise Refusal(f"The node {node.name!r} cannot go on from the answers to request lines. {AS_ROWS}")
