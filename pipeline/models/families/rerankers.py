"""The question that Qwen3-Reranker was trained to answer with yes or no. Other language models are asked it too."""

from typing import Any

ANSWERS = ("yes", "no")
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
SYSTEM = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
QUESTION = "<Instruct>: {instruction}\n<Query>: {query}\n<Document>: {document}"
_QWEN3_CHAT = (
    "<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n{question}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)


def published_chat(config: Any) -> str | None:
    """The turns around the question, where a family's rerankers were trained on others than its template gives."""
    return _QWEN3_CHAT if config.model_type == "qwen3" else None
