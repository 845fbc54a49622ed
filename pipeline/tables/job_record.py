"""`job.json`: which job a result folder belongs to, and how far it has come."""

import json
from typing import Any

import pyarrow as pa
import xxhash

from pipeline.errors import BrokenRun, Refusal
from pipeline.options import OutputOptions
from pipeline.tables.dataset import Dataset
from pipeline.tables.result_folder import ResultFolder


class JobRecord:
    def __init__(self, options: OutputOptions, dataset: Dataset, identity: dict[str, Any], config: dict[str, Any]):
        """`identity` holds everything that shapes the table, by the name that a user knows it by."""
        identity = json.loads(json.dumps(identity))
        fingerprint = xxhash.xxh3_128_hexdigest(json.dumps(identity, sort_keys=True).encode())
        self.folder = ResultFolder(options.path or f"outputs/{dataset.name}-{fingerprint[:10]}")
        if any(self.folder.contains(file.path) for file in dataset.files):
            raise Refusal(f"The result would replace the dataset in {self.folder.url}. Choose another output.path.")
        self._options = options
        self._started = False
        self._content: dict[str, Any] = {
            "status": "running",
            "rows_done": 0,
            "rows_total": dataset.rows,
            "parts": 0,
            "fingerprint": fingerprint,
            "identity": identity,
            "config": config,
        }

    def finished_metrics(self) -> dict[str, Any] | None:
        """The metrics of this very job, if the folder holds all of it. Another job's rows are a refusal."""
        earlier = self.folder.read_json("job.json")
        if earlier is None or self._options.overwrite:
            return None
        if earlier.get("fingerprint") == self._content["fingerprint"]:
            parts = self.folder.count_parts(self._options.format)
            complete = earlier["status"] == "complete" and earlier["parts"] == parts
            return self.folder.read_json("metrics.json") if complete else None
        if earlier.get("rows_done") == 0:
            return None
        before, now = earlier.get("identity", {}), self._content["identity"]
        changed = [key for key in now if before.get(key) != now[key]]
        raise Refusal(
            f"{self.folder.url} holds another job. This one differs in: {', '.join(changed)}.\n"
            "Choose another output.path, or replace it with output.overwrite=true."
        )

    def start(self) -> None:
        if self._started:
            return
        self._started = True
        try:
            self.folder.clear()
            self._save()
        except (BrokenRun, OSError) as error:
            raise Refusal(f"{error}\nChoose another output.path.") from None

    def add_part(self, table: pa.Table, rows: int) -> None:
        self.start()
        self.folder.write_part(self._content["parts"], table, self._options.format)
        self._save(rows_done=self._content["rows_done"] + rows, parts=self._content["parts"] + 1)

    def finish(self, metrics: dict[str, Any]) -> None:
        self.folder.write_json("metrics.json", metrics)
        self._save(status="complete")

    def _save(self, **changes: object) -> None:
        self._content.update(changes)
        self.folder.write_json("job.json", self._content)
