"""Jobs under a schema, a regex and a processor, on each backend."""

import json

import pytest

from tests.support.hardware import DEVICES, only
from tests.support.jobs import steady
from tests.tasks.support import FLAG, TEXT, record

ROWS = [{"text": f"The same start: {end}"} for end in ("one", "two", "one", "")]
SCHEMA = record(a=FLAG, b=TEXT | {"maxLength": 1})
RAW = "prompt.chat=false"
STEERED = {
    "schema": [f"sampling.json_schema={json.dumps(SCHEMA)}", "sampling.max_tokens=60"],
    "regex": [r"sampling.regex=#\d\d? (up|no)", "sampling.max_tokens=20", "sampling.n=2"],
    "processor": ["sampling.processors=[{_target_:transformers.NoRepeatNGramLogitsProcessor,ngram_size:1}]"],
}


@only(*DEVICES)
@pytest.mark.parametrize("kind", STEERED)
def test_the_table_is_the_cpus(run, hardware, kind):
    expected = run(ROWS, RAW, *STEERED[kind], "cache.dtype=float32").table
    assert steady(run(ROWS, RAW, *STEERED[kind], *hardware.overrides()).table) == steady(expected)
    assert expected["error"].null_count == len(expected)


@pytest.mark.parametrize("kind", STEERED)
def test_bits_depend_on_neither_batch_nor_chunk(run, kind):
    settings = RAW, *STEERED[kind], "sampling.temperature=1", "sampling.logprobs=2"
    alone = run(ROWS, *settings, "scheduler.max_running=1", "scheduler.chunk_tokens=3").table
    assert steady(alone) == steady(run(ROWS, *settings).table)
    assert len(set(alone["generated_text"].to_pylist())) > 2
