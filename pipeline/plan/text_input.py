"""Decides whether a task's model is given plain texts or a conversation, and which texts."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.core.compatibility import SENTENCE_MODULES, Behaviour
from pipeline.core.options import Options
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.pooled import uses
from pipeline.models.pooled.sentence_modules import SentenceModules
from pipeline.prompts.builder import template_source
from pipeline.prompts.columns.layouts import Layout
from pipeline.prompts.texts.columns import TextSource, named_source, query_and_document
from pipeline.prompts.texts.format import Purpose, chat_option


def check_suits(purpose: Purpose, options: Options, checkpoint: Checkpoint) -> None:
    """Refuse a model that is made for something else, before its prompts are looked at."""
    if purpose.startswith("embed"):
        # Any decoder can give its hidden states, as in the first release.
        suits = bool(options.embed.pooling) or not checkpoint.architecture.is_bidirectional or uses.embeds(checkpoint)
    elif purpose == "rerank":
        suits = uses.reranks(checkpoint)
    else:
        suits = not checkpoint.architecture.is_bidirectional or (purpose == "classify" and bool(checkpoint.labels))
    if not suits:
        raise Refusal(f"{uses.made_for(checkpoint)}.")
    is_scored = purpose == "rerank" or (purpose == "classify" and checkpoint.labels)
    if is_scored and (problem := uses.unrun_code(checkpoint)):
        raise Refusal(f"{problem}. If that code is the same as transformers', remove auto_map from config.json.")


def modules_for(purpose: Purpose, checkpoint: Checkpoint, behaviour: Behaviour) -> SentenceModules | None:
    """The checkpoint's files from sentence-transformers, if they were saved for this purpose."""
    if purpose.startswith("embed"):
        is_read = checkpoint.has_sentence_modules and behaviour.has(SENTENCE_MODULES)
        modules = checkpoint.sentence_modules if is_read else None
        return modules if modules and not modules.is_cross_encoder else None
    is_read = purpose == "rerank" or (purpose == "classify" and bool(checkpoint.labels))
    modules = checkpoint.sentence_modules if is_read else None
    return modules if modules and modules.is_cross_encoder else None


def text_sources(
    purpose: Purpose,
    options: Options,
    checkpoint: Checkpoint,
    modules: SentenceModules | None,
    columns: Sequence[str],
    layout: Layout | None,
    needs_chat: str | None,
) -> tuple[TextSource, ...]:
    """The sources of the model's plain texts. There are none if the task builds an ordinary prompt.

    `needs_chat` names a part of the job that plain text has no place for, if there is one.
    """
    template = template_source(options.prompt)
    is_encoder, is_classifier = checkpoint.architecture.is_bidirectional, purpose == "classify" and checkpoint.labels
    if not (is_encoder or is_classifier or modules or purpose == "rerank"):
        return ()
    if layout and layout.messages:
        needs_chat = f"the conversation in {layout.column!r}; choose its text with prompt.template"
    option = chat_option(replace(options.prompt, chat_template=None) if purpose == "rerank" else options.prompt)
    if purpose == "rerank":
        if template is not None and uses.answers_in_words(checkpoint):
            return ()
        needs_chat = "prompt.template; rerank.query and rerank.document may be templates" if template else needs_chat
    if conflict := needs_chat or option:
        if is_encoder or not purpose.startswith("embed"):
            raise Refusal(f"{checkpoint.name} is given plain text, so it has no place for {conflict}.")
        return ()
    if purpose == "rerank":
        return query_and_document(options.rerank, columns)
    if template is None:
        first = TextSource("prompt.template", layout.column if layout else "text")
    else:
        first = TextSource("prompt.file" if options.prompt.file else "prompt.template", template, is_template=True)
    pair = options.classify.text_pair if is_classifier else None
    return (first, named_source("classify.text_pair", pair, columns)) if pair else (first,)
