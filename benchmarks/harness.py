"""Scores of a multiple-choice task beside those of lm-evaluation-harness. Needs `pip install lm_eval`."""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import pipeline
from benchmarks.workloads import MODEL

CONTEXT, DELIMITER = "Question: {{ question }}\nAnswer:", " "
METRICS = {"acc": "none", "acc_norm": "characters"}  # the harness's, and the `classify.normalize` that gives each
BOUND = 1e-3  # on the difference of a summed logprob
# Each answer is a wrong choice for the other questions of its group.
FACTS = {
    "What is the capital of {}?": "France=Paris,Iceland=Reykjavík,Malaysia=Kuala Lumpur,Peru=Lima,Colombia=Bogotá,"
    "Ethiopia=Addis Ababa,Japan=Tokyo,Burkina Faso=Ouagadougou",
    "What is {} for?": "a kettle=boiling water,a saw=cutting wood,an umbrella=keeping the rain off your head,"
    "a bed=sleeping,a compass=finding out which way is north,a pen=writing,a ladder=reaching high places,soap=washing",
    "What is {}?": "2 + 2=4,6 * 7=42,10 * 10=100,9 - 8=1,1 / 2=0.5,3 - 5=-2,30 * 40=1200,5 + 7=12",
    "How many legs has {}?": "a snake=none,a hen=2,a dog=four,an ant=6,a spider=eight,a crab=10,a tripod=three",
}


def made_up_rows() -> list[dict[str, Any]]:
    rng, rows = random.Random(0), []
    for question, facts in FACTS.items():
        answers = dict(fact.split("=") for fact in facts.split(","))
        for subject, answer in answers.items():
            choices = rng.sample([other for other in answers.values() if other != answer], rng.randint(1, 4))
            choices.insert(label := rng.randint(0, len(choices)), answer)
            rows.append({"question": question.format(subject), "choices": choices, "label": label})
    return rows


def harness_samples(rows: list[dict[str, Any]], model: str) -> list[dict[str, Any]]:
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.evaluator import evaluate
    from lm_eval.models.huggingface import HFLM

    config = {
        "task": "local",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)},
        "test_split": "test",
        "num_fewshot": 0,
        "output_type": "multiple_choice",
        "doc_to_text": CONTEXT,
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "target_delimiter": DELIMITER,
        "metric_list": [{"metric": name, "aggregation": "mean", "higher_is_better": True} for name in METRICS],
    }
    results = evaluate(HFLM(model, device="cpu", dtype="float32"), {"local": ConfigurableTask(config=config)})
    return sorted(results["samples"]["local"], key=lambda sample: sample["doc_id"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", type=Path, nargs="?", help="JSON Lines with question, choices, and label as an index")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further options for Prefold")
    arguments = parser.parse_args()
    rows = list(map(json.loads, arguments.task.read_text().splitlines())) if arguments.task else made_up_rows()

    samples, is_equal = harness_samples(rows, arguments.model), True
    theirs = [float(logprob) for sample in samples for logprob, _ in sample["filtered_resps"]]
    job = [f"model={arguments.model}", "hardware=cpu", "cache.dtype=float32", "dag=classify", *arguments.set]
    job += ["prompt.chat=false", f"prompt.template={CONTEXT}{DELIMITER}", "classify.end_of_turn=false"]
    job += ["classify.choices_column=choices", "evaluate.gold=label", "evaluate.gold_as=index"]
    print(f"{len(rows)} rows, {len(theirs)} choices")
    print("| | Harness | Prefold | Rows that differ | Largest difference of a logprob |\n|---|--:|--:|--:|--:|")
    for metric, normalize in METRICS.items():
        with tempfile.TemporaryDirectory() as folder:
            result = pipeline.run(rows, [*job, f"classify.normalize={normalize}", f"output.path={folder}"])
            table = result.table.to_pylist()
        ours = [logprob for row in table for logprob in row["choice_logprobs"]]
        gap = max(abs(one - other) for one, other in zip(ours, theirs, strict=True))
        differing = sum(row["correct"] != bool(sample[metric]) for row, sample in zip(table, samples, strict=True))
        accuracy = sum(sample[metric] for sample in samples) / len(samples)
        print(f"| {metric} | {accuracy:.4f} | {result.metrics['accuracy']:.4f} | {differing} | {gap:.1e} |")
        is_equal &= not differing and gap < BOUND
    sys.exit(0 if is_equal else "The two differ.")


if __name__ == "__main__":
    main()
