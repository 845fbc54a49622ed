"""A large cell is not copied for all of its samples at once."""

import pyarrow as pa
import pytest

from pipeline.engine.engine import Engine
from pipeline.engine.request import Request
from pipeline.results import parts
from pipeline.results.folder import ResultFolder
from pipeline.results.writer import ResultWriter
from tests.support.engines import bits, generate, open_engine, random_tokens
from tests.support.graphs import ask, node

MIB = 2**20
SMALL_WINDOW = "prefix_match.window_size=8MiB"


def sampling(samples):
    return ask("{{ text }}", "load", tokens=1, sampling={"n": samples, "temperature": 1.0})


GRAPHS = {
    "alone": lambda samples: {"drawn": sampling(samples)},
    "vote": lambda samples: {"drawn": sampling(samples), "vote": node("vote", "drawn")},
    "branches": lambda samples: {
        "drawn": sampling(samples),
        "once": ask("{{ text }}", "load", tokens=1),
        "either": node("coalesce", "drawn", "once", columns=["drawn_generated_text", "once_generated_text"]),
    },
    "a later step and a vote": lambda samples: {
        "drawn": sampling(samples),
        "judged": ask("{{ text }}?", "drawn", tokens=1),
        "vote": node("vote", "judged"),
    },
}


@pytest.fixture
def most_held(monkeypatch):
    """The most that Arrow has held whenever the writer took a batch or wrote a part."""
    held, before = [], pa.total_allocated_bytes()

    def watched(method):
        def call(*arguments):
            held.append(pa.total_allocated_bytes() - before)
            return method(*arguments)

        return call

    monkeypatch.setattr(ResultWriter, "add", watched(ResultWriter.add))
    monkeypatch.setattr(ResultFolder, "write_part", watched(ResultFolder.write_part))
    return lambda: max(held)


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize(("rows", "samples"), [(30, 20), (1, 600)])
def test_memory_stays_within_the_windows(run_graph, most_held, graph, rows, samples):
    """The table has 150 MiB of these cells. Behind a stalled writer, the windows and buffers hold up to 106."""
    dataset = [{"text": str(number), "cell": f"{number:0{MIB // 4}}"} for number in range(rows)]
    result = run_graph(dataset, GRAPHS[graph](samples), SMALL_WINDOW)
    assert most_held() < 128 * MIB
    table = result.table
    assert table["cell"] == pa.chunked_array([row["cell"]] * samples for row in dataset)
    assert table["sample_index"].to_pylist() == [*range(samples)] * rows
    assert table["error"].null_count == len(table)


def test_a_failed_row_is_not_copied_either(run_graph, most_held):
    table = run_graph([{"text": None, "cell": "a" * (MIB // 4)}], GRAPHS["vote"](600), SMALL_WINDOW).table
    assert most_held() < 96 * MIB
    assert (len(table), table["error"].null_count) == (600, 0)


def test_a_large_part_is_read_back_in_pieces(run, monkeypatch, tmp_path):
    monkeypatch.setattr(parts, "ROW_GROUP_BYTES", MIB)
    options = "sampling.n=100", "sampling.temperature=1", "prompt.template={{ text }}", f"output.path={tmp_path}/r"
    rows = [{"text": "a", "cell": "a" * 100_000}]
    run(rows, *options)
    sizes = [batch.nbytes for batch in ResultFolder(f"{tmp_path}/r").batches("parquet")]
    assert max(sizes) < MIB
    assert sum(sizes) > 100 * 100_000

    read_part = ResultFolder.read_part

    def some_columns(folder, number, format, names):
        assert names is not None, "resuming read a whole part"
        return read_part(folder, number, format, names)

    monkeypatch.setattr(ResultFolder, "read_part", some_columns)
    assert run(rows, *options).metrics["rows"] == 1


@pytest.mark.slow
def test_a_row_whose_samples_pass_2_gib(run, most_held):
    options = "sampling.n=2200", "sampling.temperature=1", "sampling.max_tokens=1", "prompt.template={{ text }}"
    result = run([{"text": "a", "cell": "a" * MIB}], *options)
    assert most_held() < 200 * MIB
    assert sum(map(len, ResultFolder(result.path).batches("parquet", ["sample_index"]))) == 2200


@pytest.mark.parametrize(("rows", "samples"), [(1, 100), (25, 4)])
def test_only_a_few_samples_hold_a_copy_of_their_prompt(tiny, monkeypatch, rows, samples):
    prompts = [random_tokens(100, seed) for seed in range(rows)]
    settings = {"max_tokens": 3, "n": samples, "temperature": 1.0}
    expected = generate(open_engine(tiny), prompts, **settings)

    unanswered, copies, create, step = set(), [], Request.__post_init__, Engine.step

    def counted(engine):
        copies.append(sum(len(request.tokens) >= 100 for request in unanswered))
        answers = step(engine)
        unanswered.difference_update(sample for answer in answers for sample in answer.samples)
        return answers

    monkeypatch.setattr(Request, "__post_init__", lambda request: unanswered.add(request) or create(request))
    monkeypatch.setattr(Engine, "step", counted)
    monkeypatch.setattr("pipeline.engine.engine.MAX_COPIED_TOKENS", 500)
    found = generate(open_engine(tiny, scheduler={"max_running": 4}), prompts, **settings)
    assert max(copies) <= 16
    assert bits(found) == bits(expected)
    assert [sample.generated for sample in found[0]] == [sample.generated for sample in expected[0]]
