from itertools import count

import datasets
import pytest
from datasets import Array2D, Audio, ClassLabel, Features, Image, List, Value

from pipeline.core.options import DatasetOptions, MediaOptions, Options
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.inputs.in_memory import STAGING, staged_for
from pipeline.media.source import sources_in
from tests.support.media import encoded, picture

LABEL = ClassLabel(names=["bad", "good"])


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)


def loaded(data, media=True, **given):
    """Its rows, and the columns that are media."""
    options = Options(dataset=DatasetOptions(STAGING, **given), media=MediaOptions(enabled=media))
    with staged_for(options, data) as staged:
        return [
            row for chunk in Dataset(staged.dataset).chunks() for row in chunk.rows.to_pylist()
        ], staged.dataset.media


def numbers():
    return datasets.Dataset.from_dict({"n": range(600), "text": [f"row {n}" for n in range(600)]})


VIEWS = {
    "select": lambda data: data.select([5, 1, 599]),
    "filter": lambda data: data.filter(lambda row: row["n"] % 2),
    "shuffle": lambda data: data.shuffle(seed=0),
    "columns": lambda data: data.with_format(None, ["text"]),
    "all columns": lambda data: data.with_format("numpy", ["n"], output_all_columns=True),
    "transform": lambda data: data.with_transform(lambda rows: {"loud": [text.upper() for text in rows["text"]]}),
    "stream": lambda data: data.to_iterable_dataset(3).shuffle(seed=0).skip(2),
    "mapped stream": lambda data: data.to_iterable_dataset().map(lambda row: {"twice": 2 * row["n"]}),
    "empty": lambda data: data.select([]),
}


@pytest.mark.parametrize("view", VIEWS)
def test_the_rows_are_those_that_the_caller_sees(view):
    data = VIEWS[view](numbers())
    assert loaded(data)[0] == list(data)


@pytest.mark.parametrize("format", ["torch", "pandas"])
def test_a_format_changes_no_cell_and_stays_set(format):
    (data := numbers()).set_format(format)
    assert loaded(data)[0] == loaded(numbers().to_iterable_dataset().with_format(format))[0] == list(numbers())
    assert data.format["type"] == format


def test_a_limit_ends_an_endless_stream():
    endless = datasets.IterableDataset.from_generator(lambda: ({"n": n} for n in count()))
    assert loaded(endless, limit=2)[0] == [{"n": 0}, {"n": 1}]


@pytest.mark.parametrize("form", [lambda data: data, datasets.Dataset.to_iterable_dataset], ids=["table", "stream"])
def test_labels_come_as_their_names(form):
    kinds = {"label": LABEL, "tags": List({"tag": LABEL, "n": Value("int64")}), "grid": Array2D((1, 2), "int32")}
    cells = {"label": [1, -1], "tags": [[{"tag": 0, "n": 1}], None], "grid": [[[1, 2]]] * 2}
    assert loaded(form(datasets.Dataset.from_dict(cells, Features(kinds))))[0] == [
        {"label": "good", "tags": [{"tag": "bad", "n": 1}], "grid": [[1, 2]]},
        {"label": None, "tags": None, "grid": [[1, 2]]},
    ]


@pytest.mark.parametrize("form", [lambda data: data, datasets.Dataset.to_iterable_dataset], ids=["table", "stream"])
def test_images_and_sounds_are_media_under_any_name(form):
    cells = {"pages": [[{"bytes": encoded(picture()), "path": None}]], "call": ["/calls/a.wav"], "text": ["b.png"]}
    data = form(datasets.Dataset.from_dict(cells).cast_column("pages", List(Image())).cast_column("call", Audio()))
    (row,), media = loaded(data)
    assert media == ("pages", "call")
    assert sources_in(row["pages"], None, "/")[0].data == encoded(picture())
    assert sources_in(row["call"], None, "/")[0].location == "/calls/a.wav"
    assert loaded(data, media=False)[1] is None


def test_several_splits_are_refused():
    with pytest.raises(Refusal, match=r"splits train, test\. Pass one, as in dataset\['train'\]"):
        loaded(datasets.DatasetDict(train=numbers(), test=numbers()))
