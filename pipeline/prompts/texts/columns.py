"""Finds the columns that hold a row's text or pair of texts."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.core.options import RerankOptions
from pipeline.errors import Refusal
from pipeline.prompts.columns.names import find_column, not_a_column

QUERY_NAMES = ("query", "question")
DOCUMENT_NAMES = ("document", "passage", "text", "context", "content")


class TextSource(NamedTuple):
    option: str  # the option that gives it, for messages
    text: str  # a column's name, or a template
    is_template: bool = False


def named_source(option: str, value: str, columns: Sequence[str]) -> TextSource:
    """An option's value is a column, or else a template if it has braces."""
    if column := find_column(value, columns):
        return TextSource(option, column)
    if "{{" in value:
        return TextSource(option, value, is_template=True)
    raise not_a_column(option, value, columns)


def query_and_document(options: RerankOptions, columns: Sequence[str]) -> tuple[TextSource, TextSource]:
    query = _source("rerank.query", options.query, QUERY_NAMES, columns)
    usual = [name for name in DOCUMENT_NAMES if find_column(name, columns) != query.text]
    return query, _source("rerank.document", options.document, usual, columns)


def _source(option: str, value: str | None, usual: Sequence[str], columns: Sequence[str]) -> TextSource:
    value = value or next((name for name in usual if find_column(name, columns)), None)
    if value is None:
        raise Refusal(
            f"Which column is the {option.partition('.')[2]}? Name it in {option}. "
            f"The columns are: {', '.join(columns)}."
        )
    return named_source(option, value, columns)
