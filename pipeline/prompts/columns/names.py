"""Finds the column that a name refers to, ignoring case and surrounding spaces unless there is an exact match."""

from collections.abc import Sequence

from pipeline.errors import Refusal, suggestion


def find_column(name: str, columns: Sequence[str]) -> str | None:
    if name in columns:
        return name
    alike = [column for column in columns if column.strip().casefold() == name.strip().casefold()]
    if len(alike) > 1:
        raise Refusal(
            f"{name!r} could be the column {' or '.join(map(repr, alike))}. "
            f'Spell one exactly in a template, as in {{{{ row["{alike[0]}"] }}}}.'
        )
    return alike[0] if alike else None


def not_a_column(option: str, name: str, columns: Sequence[str]) -> Refusal:
    """The refusal for an option that names a column which is not there."""
    return Refusal(
        f"{option}={name} is not a column.{suggestion(name, columns)} The columns are: {', '.join(columns)}."
    )
