"""Answers request lines: parses each into requests of the ordinary tasks, and writes their outputs as its response.

A line is one row, however many prompts or choices it has.
"""

import pyarrow as pa

from pipeline.engine.params import Prompt
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import Refusal, RowError
from pipeline.models.pooled.head import normalized
from pipeline.openai.bodies import Bodies
from pipeline.openai.keys import EMBEDDINGS, RESPONSES
from pipeline.openai.line import Line, read_line
from pipeline.openai.requests import RequestPrompts
from pipeline.openai.settings import chat_settings_of, in_terms_of, logit_adjustment_of, sampling_of
from pipeline.prompts.builder import Prompts
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tasks.decoding.generation import GenerationSpec
from pipeline.tasks.embed import EMBEDDING, Embed
from pipeline.tasks.generate import Generate, generation_request
from pipeline.tasks.task import Requests, Sample, Task, TaskConfig

RESPONSE = pa.field("response", pa.large_string())
BYTES_PER_NUMBER = 26  # of an embedding, in its column and as JSON

State = tuple[Line, list[GenerationSpec]]  # a spec for each prompt, or none if the line asks for embeddings


class AnswerLines(Task):
    needs_logits = False  # the lines may all ask for embeddings
    failure = Generate.failure

    def __init__(self, config: TaskConfig, node: str) -> None:
        """`node` is the name of the node that runs it, which is part of its noise keys."""
        if config.dataset.lineage:
            raise Refusal("A result does not keep request lines as typed. Use their file, or give a prompt.template.")
        for option, value in vars(config.options.sampling).items():
            if value and option.endswith("_column"):
                raise Refusal(f"sampling.{option} does not apply to request lines. Put the setting in their bodies.")
        self._generate, self._embed, self._node = Generate(config), Embed(config), node
        self._bodies, self._model = Bodies(config.checkpoint), config.checkpoint.architecture
        spec = self._generate.spec
        spec = spec._replace(
            fields=(*spec.fields, EMBEDDING, RESPONSE),
            option_groups=(*spec.option_groups, "embed.pooling", "embed.prompt", "embed.prompt_name"),
            identity={**spec.identity, **self._embed.spec.identity},
            samples=1,
            answer_bytes=spec.answer_bytes * (1 + spec.samples) + BYTES_PER_NUMBER * self._embed.head.size,
            openai_body="response",
        )
        super().__init__(config, spec)

    def requests(self, prompt: Prompt, row: Cells, prompts: Prompts, noise_key: str) -> tuple[Requests, State]:
        assert isinstance(prompts, RequestPrompts)
        line, size = read_line(row), self._embed.head.size
        parts = [prompt, *(Prompt(ids, (), prompt.adapter) for ids in prompts.further(line, len(prompt.tokens)))]
        if line.body.get("dimensions", size) != size:
            raise RowError(f"body.dimensions should be {size}, the size of the model's embeddings")
        if line.url == EMBEDDINGS:
            return [request for part in parts for request in self._embed.pooling_requests(part)], (line, [])
        specs = self._specs(line, parts)
        # Noise never depends on a line's position. With a seed, it is that of the first row of an ordinary job.
        suffixes = ("0" if "seed" in line.body else f"{line.custom_id}/{at}" for at in range(len(parts)))
        keys = (f"{self._node}/{suffix}" for suffix in suffixes)
        return list(map(generation_request, parts, specs, keys)), (line, specs)

    def read(self, output: RequestOutput, state: State) -> list[Sample]:
        (line, specs), parts = state, output.parts or [output]
        if error := next((request.error for part in parts for request in part.samples if request.error), None):
            return [{**self.failure, "error": error}]
        prompt_tokens = sum(part.samples[0].prompt_length for part in parts)
        if line.url == EMBEDDINGS:
            head, as_base64 = self._embed.head, line.body.get("encoding_format") == "base64"
            count, pooled = len(head.poolings), [part.values for part in parts]
            states = [head(pooled[at : at + count]) for at in range(0, len(parts), count)]
            response = self._bodies.embeddings(states, prompt_tokens // count, as_base64)
            return [{"embedding": normalized(states[0]), "response": response}]

        choices = [choice for samples in map(self._generate.read, parts, specs) for choice in samples]
        if line.body.get("parallel_tool_calls") is False:
            choices = [choice | {"tool_calls": choice["tool_calls"] and choice["tool_calls"][:1]} for choice in choices]
        if line.url == RESPONSES:
            reasoning_tokens = specs[0].output.parser.count_reasoning_tokens(choices[0]["generated_tokens"])
            response = self._bodies.response(line, choices[0], prompt_tokens, reasoning_tokens)
        else:
            response = self._bodies.completion(line.custom_id, choices, prompt_tokens, line.is_chat)
        errors = (in_terms_of(line, choice["error"]) for choice in choices if choice["error"])  # such as cut-off JSON
        return [choices[0] | {"response": response, "error": next(errors, None)}]

    def usage(self, output: RequestOutput, state: State) -> dict[str, int]:
        usages = [self._generate.usage(part, None) for part in output.parts or [output]]
        return {name: sum(usage[name] for usage in usages) for name in usages[0]}

    def _specs(self, line: Line, parts: list[Prompt]) -> list[GenerationSpec]:
        """How to continue each prompt, under the settings of the line's body."""
        if problem := self.config.checkpoint.head_fault:
            raise RowError(problem)
        generation, specs = self._generate.generation, []
        sampling, settings = sampling_of(line, generation.sampling), chat_settings_of(line, self.chat)
        adjustment = logit_adjustment_of(line, self._model.vocabulary_size)
        for part in parts:
            try:
                spec = generation.spec_for({}, part.tokens, settings, sampling)
            except RowError as error:
                raise RowError(in_terms_of(line, str(error))) from None
            specs.append(spec._replace(constraints=spec.constraints._replace(adjustment=adjustment)))
        return specs
