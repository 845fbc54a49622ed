import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.config.compose import load_options
from pipeline.config.sweep import expand_sweep
from pipeline.errors import Refusal

TEXTS = [
    "a, b",
    "{{ x }} 'q' \"q\"",
    "${x} \\${y} ${",
    "a=b\nc\\n",
    "Rückgabe 猫",
    "???",
    "null",
    "[1]",
    " 1.10 ",
    "\\",
]


@pytest.mark.parametrize("text", TEXTS)
def test_text_arrives_as_typed(text):
    arguments = [f"prompt.template={text}", f"prompt.system={text}"]
    (job,) = expand_sweep(arguments, None)
    for options in (load_options(arguments), load_options([str(argument) for argument in job.arguments])):
        assert options.prompt.template == options.prompt.system == text


@settings(max_examples=25)
@given(st.text("${}\\'\":?a", min_size=1))
def test_any_text_arrives_as_typed(text):
    assert load_options([f"prompt.template={text}", f"dataset=./{text}"]).prompt.template == text


@pytest.mark.parametrize(
    ("typed", "stops"),
    [
        ("[true,1.10,Rückgabe]", ("true", "1.10", "Rückgabe")),
        ("\\n", ("\n",)),
        ("[\\n\\n, Q:]", ("\n\n", "Q:")),
        ("""["a, b",' c', "\\"", ${x}]""", ("a, b", " c", '"', "${x}")),
        ("a, b", ("a, b",)),
        ('"\\n"', ("\n",)),
        ("[]", ()),
    ],
)
def test_stops_stay_strings(typed, stops):
    assert load_options([f"sampling.stop={typed}"]).sampling.stop == stops


def test_a_plus_makes_no_difference():
    assert load_options(["+hardware=cpu", "+sampling.n=2"]) == load_options(["hardware=cpu", "sampling.n=2"])
    assert load_options(["+hardware=cpu"]).hardware.backend == "cpu"


def test_names_and_paths():
    demo = load_options([])
    assert Path(demo.dataset.path).is_file()
    assert (demo.model.path, "ticket" in demo.prompt.template) == ("HuggingFaceTB/SmolLM2-360M-Instruct", True)
    for key in ("dataset", "dataset.path"):
        other = load_options([f"{key}=date=2026/a b,c.csv", "model=org/name"])
        assert (other.dataset.path, other.model.path) == ("date=2026/a b,c.csv", "org/name")
        assert (other.prompt, other.sampling) == (type(other.prompt)(), type(other.sampling)())
    assert load_options(["prompt.file=a.j2"]).prompt.template is None


@pytest.mark.parametrize(
    ("typed", "size"), [("512MiB", 2**29), ("1.5GB", 15 * 10**8), ("4096", 4096), ("2Gi", 2**31), ("3k", 3000)]
)
def test_sizes(typed, size):
    assert load_options([f"cache.device_size={typed}"]).cache.device_size == size


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("sampling.max_token=3", "Did you mean 'sampling.max_tokens'"),
        ("+sampling.temprature=1", "Did you mean 'sampling.temperature'"),
        ("max_tokens=3", "Did you mean 'sampling.max_tokens'"),
        ("datset=a.csv", "Did you mean 'dataset'"),
        ("promt.template=a {{ b }}", "Did you mean 'prompt.template'"),
        ("sampling.max_tokens=0", "sampling.max_tokens should be greater than or equal to 1"),
        ("sampling.max_tokens=true", "should be a valid integer"),
        ("sampling.temperature=nan", "sampling.temperature should be a finite number"),
        ("sampling.top_p=2", "sampling.top_p"),
        ("sampling.n=1,2", "multirun"),
        ("sampling.n={", "sampling.n"),
        ("model.precision=fp8", "'full', 'int16', 'int8' or 'int4'"),
        ("cache.device_size=lots", "such as 512MiB"),
        ("cache.device_size='1,5GB'", "such as 512MiB"),
        ("cache.device_size=1.5.2GB", "such as 512MiB"),
        ("hardware=tpu", "The choices are: auto, cpu, cuda, metal, mlx"),
        ("hydra.run.dir=x", "output.path"),
        ("reviews.csv", "key=value"),
    ],
)
def test_refusals(argument, message):
    with pytest.raises(Refusal, match=re.escape(message)):
        load_options([argument])


def test_a_users_own_groups(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "mine.yaml").write_text("path: /models/${dataset.path}\nprecision: int8\n")
    (tmp_path / "model" / "typo.yaml").write_text("precison: int8\n")
    model = load_options(["model=mine", "dataset=${a}"], str(tmp_path)).model
    assert (model.path, model.precision) == ("/models/${a}", "int8")
    with pytest.raises(Refusal, match=r"Did you mean 'model\.precision'"):
        load_options(["model=typo"], str(tmp_path))


def test_a_sweep_is_the_product_of_its_values(tmp_path):
    (tmp_path / "b,c.csv").touch()
    arguments = [f"dataset=a.csv,{tmp_path}/b,c.csv", "sampling.seed=range(2)", "sampling.stop=[x,y]", "hardware=cpu"]
    assert [job.swept for job in expand_sweep(arguments, None)] == [
        {"dataset": dataset, "sampling.seed": seed} for dataset in ("a.csv", f"{tmp_path}/b,c.csv") for seed in "01"
    ]


def test_the_last_value_wins():
    assert load_options(["dataset=a.csv", "dataset=demo", "model=/x", "model=smollm2_360m"]) == load_options([])
    assert load_options(["dataset=demo", "dataset=a.csv"]) == load_options(["dataset=a.csv"])


def test_a_users_experiment_inherits_nothing_from_the_demo(tmp_path):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment" / "mine.yaml").write_text("# @package _global_\ndataset: {path: a.csv}\n")
    assert load_options(["+experiment=mine"], str(tmp_path)) == load_options(["dataset=a.csv"])


def test_one_jobs_values_do_not_reach_the_next():
    """These differ only in literal values, so they share one composed config."""
    plain = load_options(["dag=generate"])
    other = load_options(
        ["dag=generate", "dag.decode.model=other/model", "prompt.system=Be brief.", "output.path=there"]
    )
    assert other != plain
    assert load_options(["dag=generate"]) == plain
