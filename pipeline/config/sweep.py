"""Expands `-m` arguments into one list of arguments for each job."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from pipeline.config.arguments import LIST_KEYS, PATH_KEYS, Argument
from pipeline.config.compose import Composition
from pipeline.errors import Refusal, first_line

MOST_JOBS = 10_000


@dataclass(frozen=True)
class SweepJob:
    arguments: list[Argument]
    swept: dict[str, str]
    output_path: str | None


def expand_sweep(texts: Sequence[str], config_dir: str | None) -> list[SweepJob]:
    """A job that will be refused is kept, so that the others run. If all will be, the sweep is refused."""
    jobs, refusals = [], []
    combinations = list(_combinations([Argument.parse(text) for text in texts]))
    for arguments, swept in combinations:
        try:
            composition = Composition(arguments, config_dir)
            preset, output_path = composition.preset_sweep(), composition.options().output.path
        except Refusal as refusal:
            refusals.append(refusal)
            preset, output_path = [], None
        jobs += [SweepJob(arguments + more, swept | also, output_path) for more, also in _combinations(preset)]
    if len(refusals) == len(combinations):
        raise refusals[0]
    return jobs


def _combinations(arguments: list[Argument]) -> Iterator[tuple[list[Argument], dict[str, str]]]:
    axes = [[replace(argument, value=value) for value in _values(argument)] or [argument] for argument in arguments]
    for number, chosen in enumerate(product(*axes)):
        if number == MOST_JOBS:
            raise Refusal(f"A sweep may have at most {MOST_JOBS:,} jobs.")
        yield list(chosen), {each.key: str(each.value) for each, axis in zip(chosen, axes, strict=True) if axis[1:]}


def _values(argument: Argument) -> list[str]:
    """The values that an argument sweeps, or none."""
    value = argument.value or ""
    if argument.key in PATH_KEYS:
        return _paths(value.split(","))
    if argument.key in LIST_KEYS and value.startswith("["):
        return re.split(r"(?<=\]),(?=\[)", value)
    if argument.is_literal:
        return []
    try:
        override = OverridesParser.create().parse_override(str(argument))
        sweep = override.sweep_string_iterator() if override.is_sweep_override() else iter(())
        return [each.lower() if each in ("True", "False") else each for each in islice(sweep, MOST_JOBS + 1)]
    except HydraException as error:
        raise Refusal(f"Cannot read {argument}: {first_line(error)}") from None


def _paths(pieces: list[str]) -> list[str]:
    """A comma divides paths, unless it is part of the name of a file that exists."""
    if not pieces:
        return []
    lengths = range(len(pieces), 1, -1)
    length = next((n for n in lengths if _exists(",".join(pieces[:n]))), 1)
    return [",".join(pieces[:length]), *_paths(pieces[length:])]


def _exists(path: str) -> bool:
    try:
        return Path(path).expanduser().exists()
    except (OSError, RuntimeError):  # too long to be one name
        return False
