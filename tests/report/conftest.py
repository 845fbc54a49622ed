import json
from dataclasses import asdict

import pyarrow as pa
import pytest

from pipeline.core.options import Options
from pipeline.results.folder import ResultFolder
from pipeline.tasks.evaluation import is_correct


@pytest.fixture
def stored(tmp_path):
    """Writes the folder of a job that gave these answers, in parts of `part_rows`. It has no metrics to draw."""

    def store(name, answers, gold=None, dataset="rows", part_rows=10**6, template="{{ text }}", **columns):
        count, config = len(answers), json.loads(json.dumps(asdict(Options())))
        config["evaluate"]["gold"] = gold and "label"
        errors = columns.pop("error", [None] * count)
        inputs = {"text": columns.pop("text", [f"row {at}" for at in range(count)])} | ({"label": gold} if gold else {})
        added = {"row_index": range(count), "sample_index": [0] * count, "choice": answers, "error": errors} | columns
        if gold:
            added["correct"] = [is_correct(*sample) for sample in zip(answers, gold, map(bool, errors), strict=True)]
        table, folder = pa.table(inputs | added), ResultFolder(str(tmp_path / name))
        for number, start in enumerate(range(0, count, part_rows)):
            folder.write_part(number, table.slice(start, part_rows), "parquet")
        job = {"status": "complete", "rows_total": count, "data_bytes": sum(folder.numbered("data.parquet").values())}
        identity = {"dataset content": dataset, "prompt.template": template}
        folder.write_json("job.json", job | {"answer": "choice", "config": config, "identity": identity})
        return folder

    return store
