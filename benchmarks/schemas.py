"""Counts the right answers to questions about a text under a JSON schema, against a regex with free spacing."""

import argparse
import json
import tempfile
from pathlib import Path

import pipeline
from benchmarks.workloads import count

REQUEST = '\n\nReply in JSON, with the key "answer".'
SCHEMA = json.dumps({"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]})
CONSTRAINTS = {
    "regex with free spacing": [
        r'sampling.regex=\s{0,20}\{\s{0,20}"answer"\s{0,20}:\s{0,20}"([^"\\\n]|\\.)*"\s{0,20}\}'
    ],
    "schema, natural": [f"sampling.json_schema={SCHEMA}"],
    "schema, compact": [f"sampling.json_schema={SCHEMA}", "sampling.json_whitespace=compact"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="JSON Lines with `messages` and the right `answer`")
    parser.add_argument("--rows", type=count, default=50, metavar="N", help="only the first rows")
    parser.add_argument("--show", action="store_true", help="print every reply")
    parser.add_argument("overrides", nargs="*", help="further options, such as model=smollm2_135m")
    arguments = parser.parse_intermixed_args()
    rows = [json.loads(line) for line in arguments.workload.read_text().splitlines()[: arguments.rows]]
    for row in rows:
        row["messages"][-1]["content"] += REQUEST

    print("| Constraint | Right answers | Row errors | Tokens |\n|---|---|---|---|")
    for name, constraint in CONSTRAINTS.items():
        with tempfile.TemporaryDirectory() as folder:
            settings = ["model=smollm2_360m", "sampling.max_tokens=96", f"output.path={folder}", *arguments.overrides]
            replies = pipeline.run(rows, [*settings, *constraint]).table.to_pylist()
        right = sum(
            reply["answer"].casefold() in reply["generated_text"].casefold() for reply in replies if not reply["error"]
        )
        errors = sum(reply["error"] is not None for reply in replies)
        tokens = sum(reply["num_generated_tokens"] for reply in replies)
        print(f"| {name} | {right} of {len(replies)} | {errors} | {tokens} |")
        for reply in replies if arguments.show else ():
            print(f"    {reply['answer']!r}: {reply['generated_text']!r}")


if __name__ == "__main__":
    main()
