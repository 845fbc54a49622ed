"""Turns the keywords and overrides of a call in Python into a job's arguments."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Annotated, Any, NamedTuple, TypedDict, get_args, get_type_hints

from pipeline.config.arguments import PATH_KEYS, Argument
from pipeline.config.python_values import arguments_for
from pipeline.errors import Refusal, suggestion
from pipeline.results.export import WRITERS


class Keywords(TypedDict, total=False):
    """The keywords of `pipeline.run` that stand for an option, each with its key. None leaves the option unset."""

    model: Annotated[str | os.PathLike[str] | None, "model"]
    template: Annotated[str | None, "prompt.template"]
    system: Annotated[str | None, "prompt.system"]
    schema: Annotated[type | Mapping[str, Any] | str | os.PathLike[str] | None, "sampling.json_schema"]
    choices: Annotated[Iterable[str] | os.PathLike[str] | None, "classify.choices"]
    gold: Annotated[str | None, "evaluate.gold"]
    max_tokens: Annotated[int | None, "sampling.max_tokens"]
    temperature: Annotated[float | None, "sampling.temperature"]
    limit: Annotated[int | None, "dataset.limit"]
    output: Annotated[str | os.PathLike[str] | None, "output.path"]


KEYS = {name: get_args(hint)[1] for name, hint in get_type_hints(Keywords, include_extras=True).items()}


class Call(NamedTuple):
    """One call of `pipeline.run`, or of an open engine's `run`."""

    dataset: object
    arguments: list[Argument]
    has_keywords: bool  # a call without any is quiet and keeps no model loaded, as in the first release
    shows_progress: bool


def read_call(
    dataset: object,
    overrides: Iterable[str],
    keywords: Keywords,
    options: Mapping[str, Any] | None,
    progress: bool | None,
    standing: Sequence[Argument] = (),
) -> Call:
    """Check what a call was given. `standing` are the arguments that its engine was opened with."""
    arguments = job_arguments(overrides, keywords, options, standing)
    has_keywords = any(value is not None for value in (*keywords.values(), options, progress))
    if has_keywords and dataset is not None and "dataset.path" in map(_option_set_by, arguments[len(standing) :]):
        raise Refusal("A dataset is passed, and the options name another. Give one.")
    if not isinstance(progress, bool | None):
        raise Refusal(f"progress should be True or False, but is {progress!r}.")
    return Call(dataset, arguments, has_keywords, has_keywords if progress is None else progress)


def parsed_overrides(overrides: Iterable[str]) -> list[Argument]:
    example = "as in overrides=['dataset.limit=10', 'sampling.max_tokens=32']"
    if isinstance(overrides, str | Mapping) or not isinstance(overrides, Iterable):
        hint = " A mapping goes in options=." if isinstance(overrides, Mapping) else ""
        raise Refusal(f"overrides must be a list with a key=value string for each option, {example}.{hint}")
    texts = list(overrides)
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise Refusal(f"overrides has {wrong[0]!r}. Each must be a key=value string, {example}.")
    return list(map(Argument.parse, texts))


def job_arguments(
    overrides: Iterable[str], keywords: Keywords, options: Mapping[str, Any] | None, standing: Iterable[Argument] = ()
) -> list[Argument]:
    """The arguments of one call. They come after the `standing` ones of an open engine, and so replace them."""
    if unknown := [name for name in keywords if name not in KEYS]:
        raise TypeError(f"run() got an unexpected keyword argument {unknown[0]!r}.{suggestion(unknown[0], KEYS)}")
    if not isinstance(options, Mapping | None):
        raise Refusal("options must be a mapping, as in options={'sampling.n': 2}. Strings go in overrides=.")
    if PurePath(output := str(keywords.get("output"))).suffix.lower() in WRITERS:
        raise Refusal(f"output= names the result's folder. For a file, call result.export({output!r}).")
    given = [(f"{name}=", KEYS[name], value) for name, value in keywords.items() if value is not None]
    given += [(f"options[{key!r}]", key, value) for key, value in (options or {}).items()]

    arguments = parsed_overrides(overrides)
    sources = dict.fromkeys(map(_option_set_by, arguments), "overrides")
    for source, key, value in given:
        for argument in arguments_for(key, value):
            if (option := _option_set_by(argument)) in sources:
                raise Refusal(f"{argument.key} is given twice, by {sources[option]} and by {source}. Give one.")
            sources[option] = source
            arguments.append(argument)
    arguments = [*standing, *arguments]
    if keywords.get("choices") is not None and all(argument.key != "dag" for argument in arguments):
        arguments.append(Argument.parse("dag=classify"))
    return arguments


def _option_set_by(argument: Argument) -> str:
    """Its key in full, since `model` and `dataset` are short for their paths."""
    return f"{argument.key}.path" if f"{argument.option}.path" in PATH_KEYS else argument.key
