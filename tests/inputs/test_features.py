"""Files that the `datasets` library saved are read as the same dataset in memory is."""

import json

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Audio, ClassLabel, Features, Image, LargeList, List, Value

from pipeline.core.compatibility import FIRST_VERSION, Behaviour
from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from tests.inputs.saved import parquet, read, stored
from tests.support.jobs import steady
from tests.support.media import encoded, picture, tone, wav

LABEL = ClassLabel(names=["bad", "good"])
LABEL_JSON = {"names": LABEL.names, "_type": "ClassLabel"}


def as_parquet(data, folder):
    data.to_parquet(path := folder / "rows.parquet")
    return path


def as_arrow(data, folder):
    data.save_to_disk(folder / "saved")
    return next((folder / "saved").glob("*.arrow"))


def described(columns, features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    return parquet(pa.table(columns).replace_schema_metadata(metadata))


def pictures():
    cells = {"photo": [{"bytes": encoded(picture(seed)), "path": None} for seed in (0, 1)], "label": [1, 0]}
    return datasets.Dataset.from_dict(cells, Features(photo=Image(), label=LABEL))


@pytest.mark.parametrize("save", [as_parquet, as_arrow])
def test_labels_come_as_their_names(tmp_path, save):
    kinds = {"label": LABEL, "tags": LargeList(LABEL), "spans": List({"tag": LABEL, "n": Value("int64")})}
    cells = {"label": [1, -1], "tags": [[0, 1], []], "spans": [[{"tag": 0, "n": 1}], None]}
    assert read(save(datasets.Dataset.from_dict(cells, Features(kinds)), tmp_path))[0] == [
        {"label": "good", "tags": ["bad", "good"], "spans": [{"tag": "bad", "n": 1}]},
        {"label": None, "tags": [], "spans": None},
    ]


def test_lists_as_older_versions_described_them():
    features = {"tags": [LABEL_JSON], "spans": {"feature": {"tag": LABEL_JSON}, "_type": "Sequence"}}
    content = described({"tags": [[1]], "spans": [{"tag": [0, 1]}]}, features)
    assert read(stored("a.parquet", content))[0] == [{"tags": ["good"], "spans": {"tag": ["bad", "good"]}}]


def test_each_shard_has_its_own_names_or_else_the_first_ones(tmp_path):
    (tmp_path / "0.parquet").write_bytes(parquet(pa.table({"label": [0]})))
    (tmp_path / "1.parquet").write_bytes(described({"label": [0]}, {"label": LABEL_JSON}))
    (tmp_path / "2.parquet").write_bytes(described({"Label": [0]}, {"Label": LABEL_JSON | {"names": ["good"]}}))
    assert [row["label"] for row in read(tmp_path)[0]] == ["bad", "bad", "good"]


def test_a_description_that_the_columns_have_outgrown_changes_nothing():
    features = {"label": LABEL_JSON, "photo": {"_type": "Image"}, "gone": LABEL_JSON, "spans": {"tag": LABEL_JSON}}
    path = stored("a.parquet", described({"label": ["mine"], "photo": [7], "spans": [1]}, features))
    assert read(path)[0] == [{"label": "mine", "photo": 7, "spans": 1}]
    assert Dataset(DatasetOptions(path)).media_columns == []


def test_a_damaged_description_gets_a_note(caplog):
    table = pa.table({"label": [1]}).replace_schema_metadata({"huggingface": '{"info": {"fea'})
    assert read(stored("a.parquet", parquet(table)))[0] == [{"label": 1}]
    (note,) = caplog.messages
    assert "Hugging Face metadata of a.parquet" in note


@pytest.mark.parametrize("save", [as_parquet, as_arrow])
def test_a_job_on_the_file_equals_the_job_in_memory(run, multimodal, tmp_path, save):
    settings = f"model={multimodal('idefics3')}", "prompt.template=Is it {{ label }}?", "sampling.logprobs=0"
    from_file, in_memory = (run(data, *settings) for data in (save(pictures(), tmp_path), pictures()))
    assert from_file.metrics["media_items"] == 2
    assert steady(from_file.table).to_pylist() == steady(in_memory.table).to_pylist()


def test_audio_and_lists_of_images_are_media_under_any_name(tmp_path):
    cells = {"pages": [[{"bytes": encoded(picture()), "path": None}]], "call": [{"bytes": wav(tone()), "path": None}]}
    schema = Features(pages=List(Image()), call=Audio()).arrow_schema
    pq.write_table(pa.table(cells, schema), tmp_path / "a.parquet")
    assert Dataset(DatasetOptions(str(tmp_path))).media_columns == ["pages", "call"]


def test_a_text_model_is_refused_the_pictures_until_media_is_off(run, tmp_path):
    path = as_parquet(pictures(), tmp_path)
    with pytest.raises(Refusal, match=r"'photo' is image.*media\.enabled=false"):
        run(path, "prompt.template={{ label }}")
    assert not run(path, "prompt.template={{ label }}", "media.enabled=false").metrics["rows_failed"]


def test_features_that_change_nothing_are_no_change_of_behaviour():
    features = {"image": {"_type": "Image"}, "n": {"dtype": "int64", "_type": "Value"}}
    dataset = Dataset(DatasetOptions(stored("a.parquet", described({"image": [b""], "n": [1]}, features))))
    assert (dataset.media_columns, dataset.behaviour.relevant) == ([], set())


def test_a_folder_of_the_first_release_keeps_its_numbers_and_its_text_model(run, tmp_path, monkeypatch, caplog):
    (folder := tmp_path / "in").mkdir()
    (folder / "card.md").touch()
    as_parquet(pictures(), folder)
    settings = "prompt.template={{ label }}", f"output.path={tmp_path}/begun"
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.inputs.dataset.Behaviour", lambda: Behaviour(FIRST_VERSION))
        run(folder, *settings, "dataset.limit=1")
    caplog.clear()
    result = run(folder, *settings)
    assert (result.table["label"].to_pylist(), result.metrics["rows_resumed"]) == ([1, 0], 1)
    assert [caplog.text.count(part) for part in ("ClassLabel", "card.md")] == [1, 1]
    again = run(folder, *settings, "output.overwrite=true", "media.enabled=false")
    assert again.table["label"].to_pylist() == ["good", "bad"]
