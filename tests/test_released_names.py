"""Every Python name of the first release, imported and called as a user's program would."""

import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from safetensors.torch import load_file

import pipeline
from pipeline import errors
from pipeline.backends import bridge
from pipeline.backends.latent_writer import LatentWriter
from pipeline.dag.stage import Stage
from pipeline.tables.columns import with_columns

ROWS = [{"text": "one and two", "gold": "yes"}, {"text": "three", "gold": "no"}]
SHORT = "sampling.max_tokens=3"
OPENING = ["tokenize.Tokenize", "prefix_match.PrefixMatch"]


class Longer(Stage):
    needs = ("row",)
    adds = (pa.field("is_longer", pa.bool_()),)

    def __init__(self, job, name, threshold):
        super().__init__(job, name)
        self.threshold, self.count = threshold, 0

    def run(self, batches):
        for batch in batches:
            longer = pc.greater(pc.utf8_length(batch["row"].field("text")), self.threshold)
            self.count += longer.true_count
            yield with_columns(batch, self.adds, {"is_longer": longer})

    def summary(self):
        return {"longer_rows": self.count}


def chain(*targets, **settings):
    """Nodes named for their modules, each reading the one before. `settings` go to the last."""
    nodes, last = {}, "load"
    for target in targets:
        name = target.partition(".")[0]
        nodes[name], last = {"_target_": f"stages.{target}", "inputs": [last]}, name
    nodes[last] |= settings
    return nodes


def test_run_and_its_result(tiny, tmp_path):
    overrides = [f"model={tiny}", "hardware=cpu", f"output.path={tmp_path}/out", SHORT]
    result = pipeline.run(dataset=ROWS, overrides=overrides, config_dir=None)
    assert (result.path, result.format, result.metrics["rows"]) == (f"{tmp_path}/out", "parquet", 2)
    assert result.table["text"].to_pylist() == [row["text"] for row in ROWS]


def test_open_engine_and_its_methods(tiny, tmp_path):
    def logprobs(name):
        overrides = [f"output.path={tmp_path}/{name}", SHORT, "sampling.logprobs=0"]
        return engine.run(dataset=ROWS, overrides=overrides).table["logprobs"]

    with pipeline.open_engine(overrides=[f"model={tiny}", "hardware=cpu"], config_dir=None) as engine:
        before = logprobs("before")
        engine.replace_weights(
            source={"model.norm.weight": load_file(tiny / "model.safetensors")["model.norm.weight"] * 2}
        )
        assert logprobs("after") != before
    engine.close()
    with pytest.raises(errors.Refusal, match="closed"):
        engine.run(ROWS)


def test_errors():
    exit_codes = {"PipelineError": 1, "Refusal": 2, "NotBuiltIn": 2, "BrokenRun": 1, "WorkersLost": 1}
    for name, exit_code in exit_codes.items():
        error = getattr(errors, name)("cause")
        assert (isinstance(error, errors.PipelineError), error.exit_code, str(error)) == (True, exit_code, "cause")
    assert issubclass(errors.NotBuiltIn, errors.Refusal)
    assert issubclass(errors.WorkersLost, errors.BrokenRun)
    assert errors.Interrupted(signal_number=2).exit_code == 130
    assert errors.first_line(error=errors.RowError("one\ntwo")) == "one"
    assert errors.suggestion(wrong="txet", known=["text"]) == " Did you mean 'text'?"


def test_a_stage_of_ones_own(run_graph):
    longer = {"_target_": f"{__name__}.Longer", "inputs": ["decode"], "threshold": 5}
    result = run_graph(ROWS, chain("decode.Decode") | {"longer": longer}, SHORT)
    assert (result.table["is_longer"].to_pylist(), result.metrics["longer_rows"]) == ([True, False], 1)


@pytest.mark.parametrize(
    ("nodes", "overrides", "column"),
    [
        (chain(*OPENING, "prefill.Prefill", "decode.Decode"), [SHORT], "generated_text"),
        (chain(*OPENING, "prefill.Prefill", "classify.Classify"), ["classify.choices=[a,b]"], "choice"),
        (chain(*OPENING, "prefill.Prefill", "score.Score"), [], "num_input_tokens"),
        (chain(*OPENING, "prefill.Prefill", "embed.Embed"), [], "embedding"),
        (chain("decode.Decode", "vote.Vote"), [SHORT, "sampling.n=2", "sampling.temperature=1"], "vote_share"),
        (chain("decode.Decode", "coalesce.Coalesce", columns=["decode_generated_text"]), [SHORT], "coalesce"),
        (chain("decode.Decode", "evaluate.Evaluate"), [SHORT, "evaluate.gold=gold"], "correct"),
    ],
    ids=lambda value: list(value)[-1] if isinstance(value, dict) else "",
)
def test_stage_targets(run_graph, nodes, overrides, column):
    assert run_graph(ROWS, nodes, *overrides).table[column].null_count == 0


def test_the_target_that_answers_request_lines(run_graph):
    lines = [{"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": "one", "max_tokens": 2}}]
    result = run_graph(lines, chain(*OPENING, "prefill.Prefill", "respond.Respond"))
    assert '"text_completion"' in result.table["response"][0].as_py()


def test_the_targets_that_store_and_restore_the_kv_cache(run_graph, tmp_path):
    rows, storage = [{"text": "one and two " * 20}], f"cache.storage={tmp_path}/kv"
    run_graph(rows, chain(*OPENING, "prefill.Prefill", "publish.Publish"), storage, "cache.write_policy=write_through")
    restored = run_graph(rows, chain(*OPENING, "restore.Restore", "decode.Decode"), storage, SHORT)
    assert restored.metrics["cached_tokens_storage"] > 0


def test_the_bridge():
    pytest.importorskip("mlx.core")
    arrays = bridge.to_mlx(arrays={"x": torch.arange(3.0)}, narrow=False, share=False)
    bridge.wait_for_mlx()
    bridge.wait_for_torch()
    assert bridge.to_torch(arrays=arrays, device="cpu")["x"].tolist() == [0, 1, 2]
    assert bridge.to_numpy(arrays=arrays)["x"].tolist() == [0, 1, 2]
    assert bridge.placement(nbytes=2**30, device="mps") == torch.device("cpu")


def test_the_latent_writer():
    cache, ones = np.zeros((1, 2, 3), np.float32), np.ones((1, 2), np.float32)
    LatentWriter(threads=1)(latent=ones, rotary=2 * ones[:, :1], cache=cache, slots=np.array([1]))
    assert cache.tolist() == [[[0, 0, 0], [1, 1, 2]]]


@pytest.mark.parametrize("module", ["pipeline", "pipeline.report", "pipeline.cache"])
def test_the_commands(module):
    done = subprocess.run([sys.executable, "-m", module, "--help"], capture_output=True, text=True, check=True)
    assert f"python -m {module}" in done.stdout
