"""Recognises a batch file's request lines."""

import pyarrow as pa

from pipeline.options import PromptOptions
from pipeline.prompts.builder import PromptBuilder


def is_request_file(schema: pa.Schema, prompt: PromptOptions) -> bool:
    return False


class RequestPrompts(PromptBuilder):
    pass
