"""Checks the keys of a DAG's node, which may override groups of the job's options."""

from collections.abc import Mapping, Sequence
from typing import Any

from pipeline.config.validate import validate
from pipeline.core.options import Options
from pipeline.errors import Refusal, suggestion


def node_settings(node: str, settings: Mapping[str, Any], known: Sequence[str], kind: str) -> dict[str, Any]:
    """The node's keys that are not null. An unknown key is refused, with a message that calls the node a `kind`."""
    for key in settings:
        if key not in known:
            raise Refusal(f"dag.{node}.{key} is not a setting of a {kind}.{suggestion(key, known)}")
    return {key: value for key, value in settings.items() if value is not None}


def node_groups(node: str, settings: Mapping[str, Any], names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """The groups of options that the node gives, out of those in `names`."""
    groups = {name: settings[name] for name in names if name in settings}
    for name, group in groups.items():
        if not isinstance(group, dict):
            raise Refusal(f"dag.{node}.{name} must be a group of options, as in {{{name}: {{key: value}}}}.")
    return groups


def node_options(node: str, inherited: dict[str, Any], groups: Mapping[str, dict[str, Any]]) -> Options:
    """The `inherited` options, overridden by the node's own groups. A refusal names the node."""
    try:
        return validate(inherited | {name: inherited[name] | group for name, group in groups.items()})
    except Refusal as refusal:
        raise Refusal(f"In dag.{node}: {refusal}") from None
