"""Expands `-m` arguments into one list of arguments for each job."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from posixpath import exists, expanduser

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from pipeline.config.arguments import LAUNCHER_KEYS, Argument
from pipeline.config.compose import Composition
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.errors import Refusal, first_line

MAX_JOBS = 10_000


@dataclass(frozen=True)
class SweepJob:
    """One job of a sweep: its arguments, the swept ones among them, and its options or their refusal."""

    arguments: list[Argument]
    swept: dict[str, str]
    options: Options | Refusal


def read_launcher(texts: Sequence[str]) -> tuple[list[str], int]:
    """The other arguments, and how many jobs run at once. As in joblib, -1 is one for each core, and -2 one fewer."""
    pairs = [text.lstrip("+").partition("=") for text in texts]
    given = {key: value for key, _, value in pairs if key in LAUNCHER_KEYS}
    launcher, count = given.get("hydra/launcher", "basic"), given.get("hydra.launcher.n_jobs", "-1")
    if launcher not in ("basic", "joblib"):
        raise Refusal(f"hydra/launcher={launcher} is not available. The choices are: basic, joblib.")
    if launcher == "basic" and "hydra.launcher.n_jobs" in given:
        raise Refusal("hydra.launcher.n_jobs needs hydra/launcher=joblib.")
    if not re.fullmatch(r"-?[1-9][0-9]{0,5}", count):
        raise Refusal(f"hydra.launcher.n_jobs should be a whole number other than 0, but is {count!r}.")
    at_once = int(count) if int(count) > 0 else max(machine.usable_cores() + 1 + int(count), 1)
    others = [text for text in texts if text.lstrip("+").partition("=")[0] not in LAUNCHER_KEYS]
    return others, at_once if launcher == "joblib" else 1


def expand_sweep(texts: Sequence[str], config_dir: str | None) -> list[SweepJob]:
    """The sweep's jobs. A refused job stays in the list, so that the others run. If all are refused, it raises."""
    jobs = []
    for arguments, swept in _combinations([Argument.parse(text) for text in texts]):
        try:
            preset = Composition(arguments, config_dir).preset_sweep()
        except Refusal:
            preset = []
        for more, also in _combinations(preset):
            try:
                options: Options | Refusal = Composition(arguments + more, config_dir).options()
            except Refusal as refusal:
                options = refusal
            jobs.append(SweepJob(arguments + more, swept | also, options))

    settings_of: dict[str, dict[str, str]] = {}
    for job in jobs:
        if isinstance(job.options, Options) and settings_of.setdefault(repr(job.options), job.swept) != job.swept:
            raise Refusal(
                f"The jobs {settings_of[repr(job.options)]} and {job.swept} would be the same, "
                "because another argument overrides what is swept. Remove it."
            )
    if not settings_of and isinstance(jobs[0].options, Refusal):
        raise jobs[0].options
    return jobs


def _combinations(arguments: list[Argument]) -> Iterator[tuple[list[Argument], dict[str, str]]]:
    axes = [[replace(argument, value=value) for value in _values(argument)] or [argument] for argument in arguments]
    for number, chosen in enumerate(product(*axes)):
        if number == MAX_JOBS:
            raise Refusal(f"A sweep may have at most {MAX_JOBS:,} jobs.")
        swept = {given.key: str(given.value) for given, axis in zip(chosen, axes, strict=True) if len(axis) > 1}
        yield list(chosen), swept


def _values(argument: Argument) -> list[str]:
    """The values that an argument sweeps, or none."""
    value = argument.value or ""
    if argument.literal_kind == "path":
        return _paths(value.split(","))
    if argument.literal_kind == "list" and value.startswith("["):
        return re.split(r"(?<=\]),(?=\[|null$)", value)
    if argument.literal_kind == "name" and argument.key not in ("output.path", "output.export"):
        return value.split(",")
    if argument.literal_kind:
        return []
    try:
        override = OverridesParser.create().parse_override(str(argument))
        sweep = override.sweep_string_iterator() if override.is_sweep_override() else iter(())
        return [text.lower() if text in ("True", "False") else text for text in islice(sweep, MAX_JOBS + 1)]
    except HydraException as error:
        raise Refusal(f"Cannot read {argument}: {first_line(error)}") from None


def _paths(pieces: list[str]) -> list[str]:
    """Rejoin text that was split at commas: a comma separates paths, unless it is in the name of an existing file."""
    if not pieces:
        return []
    lengths = range(len(pieces), 1, -1)
    length = next((n for n in lengths if exists(expanduser(",".join(pieces[:n])))), 1)
    return [",".join(pieces[:length]), *_paths(pieces[length:])]
