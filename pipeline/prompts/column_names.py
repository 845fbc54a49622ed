"""Finds the column that a name means, whatever case its header was saved in."""

from collections.abc import Sequence

from pipeline.errors import Refusal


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


def prompt_column(columns: Sequence[str], strings: Sequence[str], media: Sequence[str]) -> str:
    """The column that is the prompt when there is no template."""
    for name in ("messages", "prompt", "text"):
        if found := find_column(name, [column for column in columns if column not in media]):
            return found
    text_columns = [name for name in strings if name not in media]
    if len(text_columns) == 1:
        return text_columns[0]
    if media and not text_columns:
        raise Refusal("The dataset has media and no text. Ask something, as in prompt.template='Describe this.'")
    raise which_column(columns, text_columns)


def which_column(columns: Sequence[str], text_columns: Sequence[str]) -> Refusal:
    example = next(iter(text_columns or columns), "column")
    example = example if example.isidentifier() else f'row["{example}"]'
    return Refusal(
        f"Which column is the prompt? The columns are: {', '.join(columns)}.\n"
        f"Give a template, such as prompt.template='Summarise: {{{{ {example} }}}}'."
    )
