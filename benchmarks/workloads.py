"""Workloads: JSON Lines files with a `messages` column, found in a folder or generated."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.random_model import random_llama

ROOT = Path(__file__).resolve().parent.parent
SCRATCH = ROOT / "build" / "benchmarks"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Each is one token after a space, in most vocabularies.
WORDS = "time year people way day man thing woman life child world school state family group country hand part".split()  # noqa: SIM905

TEMPLATE_HEAD, TEMPLATE_TAIL = 24, 6  # the tokens that the chat template of `MODEL` puts around a user's text


class Shape(NamedTuple):
    """Lengths in words: of the text that all rows share, that a group shares, and that is a row's own."""

    rows: int
    tokens_to_generate: int
    shared: int
    group_rows: int
    group: int
    own: int

    @property
    def prompt_tokens(self) -> int:
        return TEMPLATE_HEAD + self.shared + self.group + self.own + TEMPLATE_TAIL

    def token_rows(self, rows: int, vocabulary: int, seed: int) -> list[list[int]]:
        """Shuffled prompts of random tokens, for when there is no tokenizer."""
        rng = random.Random(seed)

        def tokens(count: int) -> list[int]:
            return rng.choices(range(vocabulary), k=count)

        shared, tail = tokens(TEMPLATE_HEAD + self.shared), tokens(TEMPLATE_TAIL)
        groups = [tokens(self.group) for _ in range(0, rows, self.group_rows)]
        prompts = [shared + groups[row // self.group_rows] + tokens(self.own) + tail for row in range(rows)]
        rng.shuffle(prompts)
        return prompts


SHAPES = {
    "intent": Shape(rows=256, tokens_to_generate=8, shared=540, group_rows=1, group=0, own=13),
    "docqa": Shape(rows=160, tokens_to_generate=16, shared=0, group_rows=5, group=195, own=13),
    "math": Shape(rows=64, tokens_to_generate=128, shared=0, group_rows=1, group=0, own=60),
    "fewshot": Shape(rows=64, tokens_to_generate=64, shared=1350, group_rows=1, group=0, own=62),
}


@dataclass(frozen=True)
class Workload:
    path: Path
    tokens_to_generate: int
    rows: int | None = None

    @property
    def name(self) -> str:
        return self.path.stem

    def prompts(self, tokenizer: Any) -> list[list[int]]:
        """The token ids as transformers makes them."""
        rows = [json.loads(line) for line in self.path.read_text().splitlines()[: self.rows]]
        return [tokenizer.apply_chat_template(row["messages"], add_generation_prompt=True)["input_ids"] for row in rows]

    def overrides(self, hardware: str = "cpu") -> list[str]:
        data = [f"dataset={self.path}", f"dataset.limit={self.rows or 'null'}"]
        return [
            *data,
            f"hardware={hardware}",
            "+experiment=benchmark",
            f"sampling.max_tokens={self.tokens_to_generate}",
        ]

    def measure(self, *overrides: str, hardware: str = "cpu") -> dict[str, Any]:
        """The metrics of one run, in a process of its own."""
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "pipeline", *self.overrides(hardware), *overrides, f"output.path={folder}"]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, cwd=ROOT)
            return dict(json.loads(Path(folder, "metrics.json").read_text()))


def argument_parser(description: str | None, takes_model: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workloads", type=Path, help="a folder of NAME.jsonl files; by default they are generated")
    parser.add_argument(
        "--only",
        nargs="+",
        default=list(SHAPES),
        metavar="NAME[:TOKENS]",
        help="which, and how many tokens each row generates",
    )
    parser.add_argument("--rows", type=count, metavar="N", help="only the first rows of each")
    if takes_model:
        parser.add_argument("--model", type=_model, default=MODEL, help="a hub id, a folder or random:LAYERSxWIDTH")
    return parser


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _model(name: str) -> str:
    return str(random_llama(name.removeprefix("random:"), MODEL, SCRATCH)) if name.startswith("random:") else name


def chosen_workloads(arguments: argparse.Namespace) -> list[Workload]:
    workloads = []
    for name, _, tokens in (entry.partition(":") for entry in arguments.only):
        if name not in SHAPES and not (tokens and arguments.workloads):
            sys.exit(f"{name} is not one of {', '.join(SHAPES)}, so it needs --workloads and the form {name}:TOKENS.")
        path = (arguments.workloads / f"{name}.jsonl").resolve() if arguments.workloads else _generate(name)
        if not path.is_file():
            sys.exit(f"There is no {path}. Choose the workloads with --only.")
        workloads.append(Workload(path, int(tokens or SHAPES[name].tokens_to_generate), arguments.rows))
    return workloads


def _generate(name: str) -> Path:
    shape, rng = SHAPES[name], random.Random(0)

    def words(count: int) -> list[str]:
        return rng.choices(WORDS, k=count)

    shared, groups = words(shape.shared), [words(shape.group) for _ in range(shape.rows // shape.group_rows)]
    texts = [" ".join(shared + group + words(shape.own)) for group in groups for _ in range(shape.group_rows)]
    rng.shuffle(texts)
    SCRATCH.mkdir(parents=True, exist_ok=True)
    path = SCRATCH / f"{name}.jsonl"
    path.write_text("".join(json.dumps({"messages": [{"role": "user", "content": text}]}) + "\n" for text in texts))
    return path
