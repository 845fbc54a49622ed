"""How often a search finds the passage that a question was written about.

    python -m benchmarks.search docqa.jsonl

Each row's last message is a passage, then a blank line, `Question:` and a question. Every question is searched for
among all the passages, and the best few are reranked.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import pipeline

# Each embedding model's prompts, for a query and for a passage.
MODELS = {"minilm_l6": ("", ""), "e5_small": ("query: ", "passage: ")}
RERANKER, CANDIDATES = "ms_marco_minilm_l6", 5


def answers(rows: list[dict[str, str]], column: str, model: str, **options: str) -> NDArray[np.float32]:
    with tempfile.TemporaryDirectory() as folder:
        result = pipeline.run(rows, model=model, options=options, output=f"{folder}/result", progress=False)
        return np.array(result.table[column].to_pylist(), np.float32)


def show(name: str, rankings: NDArray[np.int64], right: list[int]) -> None:
    found = rankings[:, :CANDIDATES] == np.array(right)[:, None]
    print(f"{name}: first for {found[:, 0].sum()} of {len(right)}, among the best {CANDIDATES} for {found.sum()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    lines = parser.parse_args().rows.read_text().splitlines()
    pairs = [json.loads(line)["messages"][-1]["content"].split("\n\nQuestion: ") for line in lines]
    passages, questions = sorted({passage for passage, _ in pairs}), [question for _, question in pairs]
    right, rankings = [passages.index(passage) for passage, _ in pairs], {}
    for model, prompts in MODELS.items():
        asked, searched = (
            answers([{"text": text} for text in texts], "embedding", model, **{"dag": "embed", "embed.prompt": prompt})
            for texts, prompt in zip((questions, passages), prompts, strict=True)
        )
        rankings[model] = np.argsort(-asked @ searched.T, axis=1)[:, :CANDIDATES]
        show(model, rankings[model], right)

    best = rankings["minilm_l6"]
    rows = [
        {"query": query, "document": passages[at]} for query, ats in zip(questions, best, strict=True) for at in ats
    ]
    order = np.argsort(-answers(rows, "relevance", RERANKER, dag="rerank").reshape(best.shape), axis=1)
    show(f"minilm_l6, then {RERANKER}", np.take_along_axis(best, order, 1), right)


if __name__ == "__main__":
    main()
