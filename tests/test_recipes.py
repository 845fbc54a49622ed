"""Runs docs/recipes.md with a smaller model and fewer rows, and checks the manual's example graphs."""

import shlex
import subprocess
import sys

import duckdb
import pytest

import pipeline
from tests.support.manual import ROOT, blocks, make_checkout

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "docs" / "examples"
QUICKER = ["model=smollm2_135m", "hardware=cpu", "dataset.limit=3"]


def execute(command):
    """One job runs in this process, which saves it the imports."""
    match shlex.split(command):
        case ["python", "-m", "pipeline", "-m", *arguments]:
            subprocess.run([sys.executable, "-m", "pipeline", "-m", *QUICKER, *arguments], check=True)
        case ["python", "-m", "pipeline", *arguments]:
            assert pipeline.run(overrides=[*QUICKER, *arguments]).metrics["rows_failed"] == 0, command
        case ["python", "-m", "pipeline.report", *arguments]:
            subprocess.run([sys.executable, "-m", "pipeline.report", *arguments], check=True)
        case _:
            subprocess.run(["bash", "-c", command], check=True)


def test_every_recipe_runs_and_its_query_has_no_gaps(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_checkout(tmp_path)
    recipes = blocks("docs/recipes.md")
    assert len(recipes) >= 30
    for recipe, query in zip(recipes[::2], recipes[1::2], strict=True):
        if recipe.language == "python":
            exec(recipe.code, {})
        else:
            for command in recipe.commands():
                execute(command)
        rows = duckdb.sql(query.code).fetchall()
        assert rows and all(None not in row for row in rows), query.code
    pipeline.unload_model()

    def stored(columns, folder):
        return duckdb.sql(f"select {columns} from 'outputs/{folder}/data.parquet' group by all order by all").fetchall()

    assert stored("path, parsed.warranty_months", "products") == [
        ("fan.md", 12),
        ("kettle.md", 24),
        ("toaster.html", 36),
    ]
    (_, descaling), (_, noise) = stored("query, arg_max(document, relevance)", "reranked")
    assert "vinegar" in descaling and "rattles" in noise


def test_the_example_on_the_python_page(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "outputs").mkdir()
    exec(blocks("docs/python.md")[0].code, names := {})
    pipeline.unload_model()
    assert {label: order["quantity"] for label, order in names["emails"]["order"].items()} == {"a7": 3, "b2": 12}
    assert (tmp_path / "outputs/orders.xlsx").exists() and "parsed.quantity" in capsys.readouterr().out


def test_the_graphs_for_long_texts_run(tmp_path, tiny):
    text = "The kettle holds two litres. " * 6 + "\n\nThe door code of the archive is 4817.\n\n" + "It rained. " * 20
    rows = [{"text": text, "question": question} for question in ("What is the door code?", "Who painted the moon?")]

    def table(dag, *options):
        overrides = [f"model={tiny}", f"dag={dag}", f"output.path={tmp_path}/{dag}", *options]
        return pipeline.run(rows, overrides, config_dir=EXAMPLES).table.to_pylist()

    found, absent = table("look_up", "split.tokens=40")
    (asked,) = (piece for piece in found["pieces"] if piece["map_generated_text"] is not None)
    assert "4817" in text[asked["piece_start"] : asked["piece_end"]]
    assert found["generated_text"] == asked["map_generated_text"]
    assert (absent["generated_text"], absent["error"]) == (None, None)
    passages = table("passages", "dag.split.split.tokens=200")
    assert [row["piece_index"] for row in passages if row["topic_choice"]] == [0, 1, 2] * 2
    pipeline.unload_model()


def test_the_graph_in_the_docs_runs(tmp_path, tiny):
    overrides = [f"model={tiny}", "dag=triage", f"output.path={tmp_path}/result", "dag.reply.sampling.max_tokens=2"]
    (row,) = pipeline.run([{"text": "Hello"}], overrides, config_dir=EXAMPLES).table.to_pylist()
    assert (row["error"], row["reply_num_generated_tokens"]) == (None, 2 if row["mood_choice"] == "negative" else None)
