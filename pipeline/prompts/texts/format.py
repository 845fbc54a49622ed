"""Settles how a task's model reads its texts, from the checkpoint and the options that override it."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from pipeline.core.options import Options, PromptOptions
from pipeline.errors import Refusal, RowError, suggestion
from pipeline.models.families import rerankers
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.pooled import uses
from pipeline.models.pooled.sentence_modules import SentenceModules
from pipeline.prompts.chat.formatter import Chat, given_chat_options
from pipeline.prompts.chat.template import ChatTemplate
from pipeline.prompts.texts.columns import TextSource

# What the model stage that reads a prompt wants of it.
Purpose = Literal["reply", "embed", "embed documents", "classify", "rerank"]
ChatFormat = Callable[[Sequence[str]], str]  # sets a row's texts out as a conversation. Raises `RowError`
DOCUMENT_PROMPTS = ("document", "passage", "corpus")
PROBES = ("PrefoldQuery7319", "PrefoldDocument7319")
BARE_PAIR = (
    "is a decoder, and gets each query and document with no question around them. "
    "If its model card has one, give it in prompt.chat_template, with the roles query and document."
)
BORROWED_QUESTION = (
    "has no chat template for a query and a document, so it is asked a general question. "
    "If it was trained on another, give that in prompt.template, and its two answers in rerank.answers."
)


@dataclass(frozen=True)
class TextFormat:
    sources: tuple[TextSource, ...]  # one, or two for a pair
    max_length: int  # in tokens, with the special ones
    truncates: bool
    instruction: str = ""
    lowercases: bool = False
    chat: ChatFormat | None = None
    notes: tuple[str, ...] = ()

    @property
    def prefix(self) -> str:
        """What goes before the first text. A chat has its own place for the instruction."""
        return "" if self.chat else self.instruction


def chat_option(options: PromptOptions) -> str | None:
    """An option that was given, and that only a conversation has a place for."""
    given = given_chat_options(options) if options.system is None else ["system"]
    return f"prompt.{given[0]}" if given else None


def text_format(
    purpose: Purpose,
    options: Options,
    checkpoint: Checkpoint,
    modules: SentenceModules | None,
    sources: tuple[TextSource, ...],
    has_lines: bool,
) -> TextFormat:
    """The task's text format. Request lines are not truncated by default, since a response could not report it."""
    role = "document" if purpose == "embed documents" else None
    if purpose.startswith("embed"):
        role, own, option = options.embed.prompt_name or role, options.embed.prompt, "embed.prompt"
        instruction, notes = _instruction(own, role, checkpoint.name, modules)
    else:
        own, option = options.rerank.instruction if purpose == "rerank" else None, "rerank.instruction"
        instruction, notes = _instruction(own, None, checkpoint.name, modules)[0], ()

    chat = None
    if purpose == "rerank" and uses.answers_in_words(checkpoint):
        chat, notes = _reranker_chat(options.prompt, checkpoint, modules, instruction)
    elif options.prompt.chat_template or (modules and modules.uses_chat_template and options.prompt.chat):
        chat = _own_chat(options.prompt, checkpoint, modules, instruction)
        if not _shows(chat, PROBES[: len(sources)]):
            raise Refusal(
                f"The chat template of {checkpoint.name} leaves out the texts that it is given. "
                "Give another in prompt.chat_template, or use prompt.chat=false."
            )
    elif purpose == "rerank" and not checkpoint.architecture.is_bidirectional:
        notes = () if any(source.is_template for source in sources) else (f"{checkpoint.name} {BARE_PAIR}",)
    if chat and own and own.strip() not in chat(PROBES[: len(sources)]):
        raise Refusal(f"The chat template of {checkpoint.name} has no place for {option}. Leave it out.")

    context, given = checkpoint.architecture.context_length, options.prompt.max_length
    if given and given > context:
        raise Refusal(f"prompt.max_length={given} is more than the {context} tokens that {checkpoint.name} can take.")
    saved = modules and (modules.max_lengths.get(str(role)) or modules.max_length)
    max_length = given or min(saved or int(checkpoint.tokenizer.model_max_length), context)
    truncates = options.prompt.overflow == "truncate" if options.prompt.overflow else not has_lines
    lowercases = bool(modules and modules.lowercases)
    return TextFormat(sources, max_length, truncates, instruction, lowercases, chat, notes)


def _instruction(
    own: str | None, name: str | None, model: str, modules: SentenceModules | None
) -> tuple[str, tuple[str, ...]]:
    """The user's `own`, or else the checkpoint's prompt of this name, or its default one. And a note on the choice."""
    if own is not None:
        return own, ()
    prompts = modules.prompts if modules else {}
    default = prompts.get(str(modules and modules.default_prompt_name), "")
    if name is None:
        names = ", ".join(key for key, text in prompts.items() if text)
        note = f"{model} was trained with prompts, and none is chosen. embed.prompt_name takes one of: {names}."
        return default, (note,) if names and not default else ()
    for key in DOCUMENT_PROMPTS if name == "document" else (name,):
        if prompts.get(key):
            return prompts[key], ()
    if name in prompts and any(prompts.values()):
        return "", ()
    if name in ("query", "document"):
        return default, (f"{model} has no prompt for a {name}. If its model card asks for one, give embed.prompt.",)
    known = f"It has: {', '.join(prompts)}" if any(prompts.values()) else "Give the text itself in embed.prompt"
    raise Refusal(f"{model} has no prompt named {name!r}.{suggestion(name, prompts)} {known}.")


def _own_chat(
    options: PromptOptions, checkpoint: Checkpoint, modules: SentenceModules | None, instruction: str
) -> ChatFormat:
    """As in sentence-transformers: the instruction is the system's turn, and a pair's roles are query and document."""
    template = ChatTemplate(checkpoint, options.chat_template)
    template.takes_parts |= bool(modules and modules.chat_takes_parts)
    variables = {"add_generation_prompt": False, **(modules.chat_variables if modules else {})}
    system = [template.message("system", instruction)] if instruction else []

    def chat(texts: Sequence[str]) -> str:
        roles = ("query", "document") if len(texts) == 2 else ("user",)
        return template.render([*system, *map(template.message, roles, texts)], variables)

    return chat


def _reranker_chat(
    options: PromptOptions, checkpoint: Checkpoint, modules: SentenceModules | None, instruction: str
) -> tuple[ChatFormat | None, tuple[str, ...]]:
    """How a language model is asked if a document is relevant, and a note if it may not have been trained on that."""
    if modules and not modules.uses_chat_template and not options.chat_template:
        return None, ()
    chat = Chat(options, checkpoint).for_labels()
    turns = None if options.chat_template else rerankers.published_chat(checkpoint.config)
    if not options.chat or not (turns or chat.template.source):
        raise Refusal(
            f"Without a chat template, {checkpoint.name} needs the whole question in prompt.template, "
            "with prompt.chat=false."
        )
    # Many templates print any role that they are given, so a probe alone does not show what one was made for.
    if modules or re.search(r"""(["'])query\1""", chat.template.source):
        own = _own_chat(options, checkpoint, modules, instruction)
        if _shows(own, PROBES):
            return own, ()

    def ask(texts: Sequence[str]) -> str:
        task = instruction or rerankers.INSTRUCTION
        question = rerankers.QUESTION.format(instruction=task, query=texts[0], document=texts[1])
        if turns:
            return turns.format(system=rerankers.SYSTEM, question=question)
        messages = [chat.template.message("system", rerankers.SYSTEM), chat.template.message("user", question)]
        return chat.prompt(messages, chat.defaults, lambda value: value)

    if not _shows(ask, PROBES):
        raise Refusal(f"The chat template of {checkpoint.name} does not take the question. Give a prompt.template.")
    return ask, () if turns else (f"{checkpoint.name} {BORROWED_QUESTION}",)


def _shows(chat: ChatFormat, texts: Sequence[str]) -> bool:
    try:
        rendered = chat(texts)
    except RowError:
        return False
    return all(text in rendered for text in texts)
