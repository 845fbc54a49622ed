"""The task that gives each prompt's final hidden states, pooled, and passed through any layers that the model adds."""

import pyarrow as pa

from pipeline.core.compatibility import SENTENCE_MODULES
from pipeline.engine.params import EmbedParams, Prompt
from pipeline.errors import Refusal, RowError
from pipeline.models.pooled import uses
from pipeline.models.pooled.head import Head, Vector, normalized
from pipeline.tasks.pooled import PooledTask
from pipeline.tasks.task import Requests, Sample, TaskConfig, TaskSpec

EMBEDDING = pa.field("embedding", pa.list_(pa.float32()))  # not of fixed size: older pyarrow fails on its null rows
# The cheapest request that computes a prompt's KV. It needs no logits, and fails if the numbers are not finite.
PREFILL_ONLY = EmbedParams("last")


class Embed(PooledTask):
    def __init__(self, config: TaskConfig) -> None:
        options, checkpoint = config.options.embed, config.checkpoint
        self._head = head = _head(config)
        if options.prompt is not None and options.prompt_name:
            raise Refusal("Give embed.prompt or embed.prompt_name, not both.")
        if not config.text and (options.prompt is not None or options.prompt_name):
            key = "prompt_name" if options.prompt_name else "prompt"
            raise Refusal(
                f"embed.{key} is for an embedding model that is given plain text. "
                f"For this job on {checkpoint.name}, put the instruction in prompt.template."
            )
        notes, self._problem = [], None
        if config.modules and (code := uses.unrun_code(checkpoint)):
            notes.append(f"{code}. These vectors may not be those that it was trained to give.")
            self._problem = None if options.pooling else f"{code}. For hidden states without it, give embed.pooling"
        if self._problem and config.input_kind == "rows":  # request lines may ask for no embedding
            raise Refusal(f"{self._problem}.")
        if config.modules and not config.text:
            notes.append(f"{checkpoint.name} was trained on plain text, and this job gives it a conversation.")
        is_as_released = checkpoint.has_sentence_modules and not config.dataset.behaviour.has(SENTENCE_MODULES)
        if config.input_kind == "rows" and not (is_as_released or options.pooling or uses.embeds(checkpoint)):
            notes.append(f"{uses.made_for(checkpoint)}. Its hidden states may not suit a search.")
        settled = {"embed.pooling": head.poolings, "embed.normalize": normalized in head.layers[-1:]}
        spec = TaskSpec(
            fields=(EMBEDDING,),
            answer_column=EMBEDDING.name,
            option_groups=("embed",),
            requests=len(head.poolings),
            answer_bytes=4 * head.size,
            reads_every_position=head.poolings != ("last",),
            openai_body="embedding",
            identity=config.identity(settled if config.text or config.modules else {}),
            notes=tuple(notes),
        )
        super().__init__(config, spec, _tokens_of_instruction(config))

    @property
    def head(self) -> Head:
        return self._head

    def pooling_requests(self, prompt: Prompt) -> Requests:
        if self._problem:
            raise RowError(self._problem)
        return super().pooling_requests(prompt)

    def values(self, outputs: Vector) -> Sample:
        return {EMBEDDING.name: outputs}


def _head(config: TaskConfig) -> Head:
    """The checkpoint's pooling and layers, with the `embed` options applied."""
    options, architecture, modules = config.options.embed, config.checkpoint.architecture, config.modules
    usual = Head(("mean" if architecture.is_bidirectional else "last",), (), architecture.hidden_size)
    poolings, layers, size = (modules and modules.head) or usual
    if options.pooling:
        if len(poolings) > 1 and any(layer is not normalized for layer in layers):
            raise Refusal(f"The layers of {config.checkpoint.name} need its own poolings. Leave embed.pooling out.")
        poolings, size = (options.pooling,), size // len(poolings)
    if options.normalize is not None and layers[-1:] == (normalized,):
        layers = layers[:-1]
    if modules and modules.dimensions:
        size = min(size, modules.dimensions)
        layers += (lambda vector: vector[:size],)
    return Head(poolings, layers + (normalized,) * bool(options.normalize), size)


def _tokens_of_instruction(config: TaskConfig) -> int:
    """How many tokens at the start the model leaves out of its pooling, counted as sentence-transformers does."""
    if not (config.modules and config.text and config.text.prefix) or config.modules.pools_prompt:
        return 0
    tokenizer, prefix = config.checkpoint.tokenizer, config.text.prefix
    ids = tokenizer.encode(prefix.lower() if config.text.lowercases else prefix)
    return len(ids) - (ids[-1] in tokenizer.all_special_ids) if ids else 0
