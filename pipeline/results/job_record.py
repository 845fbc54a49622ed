"""A job's claim on its folder: whose it is, what earlier runs left there, and how far this one has come."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.core.options import Options
from pipeline.errors import BrokenRun, Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.inputs.formats.earlier_result import Lineage
from pipeline.results.folder import LINES, LOG, MEDIA_HASHES, ResultFolder, file_name
from pipeline.results.identity import MAX_TOKENS, Identity, folder_for
from pipeline.results.journal import Journal
from pipeline.results.lock import Lease, SystemLock, lock_folder
from pipeline.results.resume_state import Earlier
from pipeline.tables.columns import ResultLayout

MEND = "Choose another output.path, or replace it with output.overwrite=true."


class JobRecord:
    def __init__(
        self,
        options: Options,
        config: dict[str, Any],
        identity: Identity,
        dataset: Dataset,
        layout: ResultLayout,
        media_hashes: NDArray[np.uint64] | None,
    ) -> None:
        """`media_hashes` has, for each row, a hash of the files that it names."""
        self.folder = ResultFolder(folder_for(identity, options.output, dataset.name))
        self.earlier = Earlier(self.folder, layout)
        self.started = False
        self._options, self._identity, self._rows, self._media_hashes = (
            options.output,
            identity,
            dataset.rows,
            media_hashes,
        )
        self._dataset, self._layout = dataset, layout
        self._data = f"data.{layout.format}"
        self._resuming = False
        self._part_sizes: dict[int, int] = {}  # of the parts that should be there, by number
        self._lock: SystemLock | Lease | None = None
        self._writing = threading.RLock()
        self._content: dict[str, Any] = {
            "status": "running",
            "rows_done": 0,
            "rows_total": dataset.rows,
            "behaviour_version": dataset.behaviour.version,
            "config": config,
        }

    def claim(self) -> dict[str, Any] | None:
        """Lock the folder and find what is left to do, changing nothing. Returns the metrics if nothing is."""
        try:
            self._check_apart_from_dataset()
            self._same_job()  # a refusal need not wait for the lock
            self._lock = lock_folder(self.folder)
            self.folder.check_is_ours()
            self._check_room_for_lines()
            stored = self._same_job()
            self._resuming = stored is not None
            self._journal = Journal(self.folder, (stored or {}).get("fingerprint", self._identity.fingerprint))
            return self._resume(stored) if stored else None
        except BrokenRun as error:
            raise Refusal(str(error)) from None

    def start(self) -> None:
        with self._writing:
            if self.started:
                return
            self._check_lock()
            try:
                if self._resuming:
                    self.folder.remove_own_lines()
                    self._save(rows_done=self.earlier.rows_resumed)
                    self._remove_strays()
                else:
                    self.folder.clear()
                    self._save()
                if self._media_hashes is not None:
                    self.folder.write(MEDIA_HASHES, self._media_hashes.astype("<u8").tobytes())
            except BrokenRun as error:
                raise Refusal(f"{error}\nMake room there, or choose another output.path.") from None
            self.started = True

    def add_answers(self, answers: pa.Table, rows_done: int) -> None:
        with self._writing:
            self._ready_to_write()
            if len(answers):
                self._journal.append(answers)
            self._save(rows_done=rows_done)

    def add_part(self, number: int, table: pa.Table, rows_in_parts: int) -> None:
        """With this part, all of the first `rows_in_parts` rows are in one."""
        self._ready_to_write()
        self.folder.write_part(number, table, self._layout.format)
        size = self.folder.size(file_name(self._data, number)) or 0
        with self._writing:
            self._part_sizes[number] = size
            self._journal.forget_before(rows_in_parts)

    def give_up(self, all_failed: bool) -> None:
        """The cause was probably not in the rows, so the next run tries them again."""
        with self._writing:
            self._check_lock()
            self._save(gave_up="with no answers" if all_failed else "with answers")

    def finish(self, metrics: dict[str, Any], lines: Iterable[bytes] | None = None) -> None:
        """`lines` become data.jsonl. They are drawn when every part is there, so they may be made from the parts."""
        dataset, layout = self._dataset, self._layout
        lineage = Lineage(dataset.first_name, dataset.step, layout.format, layout.prefix, dataset.folders())
        self._ready_to_write()
        self._check_parts()
        if lines is not None:
            self._write_lines(lines)
        self._journal.forget_before(self._rows)
        self.folder.write_json("metrics.json", metrics)
        data_bytes = sum(self._part_sizes.values())
        self._save(status="complete", rows_done=self._rows, data_bytes=data_bytes, lineage=asdict(lineage))

    def add_to_log(self, lines: str) -> None:
        """If it can be done. A full disk or a lost lock has its own message."""
        if self.started:
            with suppress(BrokenRun):
                self._check_lock()
                earlier = (self.folder.read(LOG) or b"") if self._resuming else b""
                self.folder.write(LOG, earlier + lines.encode(errors="replace"))

    def close(self) -> None:
        lock, self._lock = self._lock, None
        if lock:
            lock.release()

    def _check_apart_from_dataset(self) -> None:
        if any(self.folder.contains(file.path) for file in self._dataset.files):
            raise Refusal(f"The result would replace the dataset in {self.folder.url}. Choose another output.path.")
        written = ["job.json", "metrics.json", file_name(self._data, 0), *[LINES] * (self._options.format == "openai")]
        if self._dataset.would_read(self.folder.path, written):
            raise Refusal(
                f"A result in {self.folder.url} would become part of the dataset, so the job could not resume. "
                "Choose another output.path."
            )

    def _check_parts(self) -> None:
        found = self.folder.numbered(self._data)
        for number, _ in sorted(found.items() ^ self._part_sizes.items()):
            raise self.folder.damage(file_name(self._data, number))

    def _check_room_for_lines(self) -> None:
        if self._options.format == "openai" and self.folder.exists(LINES) and not self.folder.has_own_lines():
            raise BrokenRun(
                f"{self.folder.url}/{LINES} was not written by Prefold, or has been changed. "
                "Move it, or choose another output.path."
            )

    def _write_lines(self, lines: Iterable[bytes]) -> None:
        with self.folder.writing(LINES) as stream:
            stream.writelines(line.removesuffix(b"\n") + b"\n" for line in lines)
            self._ready_to_write()
            self._check_room_for_lines()
            self._save(lines_bytes=stream.tell())

    def _same_job(self) -> dict[str, Any] | None:
        """job.json if this job goes on from it, and None if it starts afresh. Another job's rows are a refusal."""
        stored = self.folder.read_json("job.json")
        if stored is None or self._options.overwrite:
            return None
        if "identity" not in stored:
            raise Refusal(f"{self.folder.url}/job.json was not written by Prefold. Choose another output.path.")
        before = Identity(stored["identity"])
        changed = self._identity.differences(before)
        more_tokens = self._identity.only_allows_more_tokens(before)
        if not changed or (more_tokens and self._options.retry_failed):
            return stored
        has_rows = any(self.folder.numbered(each) for each in ("journal", "data.parquet", "data.arrow"))
        if not has_rows or stored.get("gave_up") == "with no answers":
            return None
        retry = "\nTo allow more tokens for its failed rows only, add output.retry_failed=true." * more_tokens
        raise Refusal(f"{self.folder.url} holds another job. This one differs in: {', '.join(changed)}.\n{MEND}{retry}")

    def _resume(self, stored: dict[str, Any]) -> dict[str, Any] | None:
        changed_media = self._changed_media()
        is_whole = stored["status"] == "complete" and stored["rows_total"] == self._rows
        is_whole = is_whole and stored["data_bytes"] == sum(self.folder.numbered(self._data).values())
        is_whole = is_whole and (self._options.format != "openai" or self.folder.has_own_lines())
        metrics = self.folder.read_json("metrics.json") if is_whole else None
        is_done = metrics and not (self._options.retry_failed and metrics["rows_failed"])

        earlier = self.earlier
        earlier.recover(self._journal.recover(), self._options.retry_failed or "gave_up" in stored)
        if earlier.end > self._rows:
            raise Refusal(f"{self.folder.url} already has rows past dataset.limit={self._rows}. {MEND}")
        for row in changed_media[earlier.has_answer(changed_media)][:1]:
            files = f"the media of row {row}, or its adapter"
            raise Refusal(f"{self.folder.url} holds another job. This one differs in: {files}.\n{MEND}")
        before = Identity(stored["identity"])
        if changed := self._identity.differences(before):
            if earlier.rows_in_parts < self._rows:
                raise Refusal(
                    f"{self.folder.url} is not finished, and a larger {MAX_TOKENS} is only for its failed rows. "
                    f"Finish it first, with {' '.join(f'{key}={before.facts[key]}' for key in changed)}."
                )
            self._identity = before
        return metrics if is_done and earlier.rows_in_parts == self._rows else None

    def _changed_media(self) -> NDArray[np.int64]:
        if self._media_hashes is None:
            return np.empty(0, np.int64)
        content = self.folder.read(MEDIA_HASHES) or b""
        before = np.frombuffer(content, "<u8", min(len(content) // 8, self._rows))
        return np.flatnonzero(before != self._media_hashes[: len(before)])

    def _remove_strays(self) -> None:
        """Parts that are damaged, empty or out of place. Their rows are computed again."""
        kept = {span.number for span in self.earlier.spans if span.on_disk}
        sizes = self.folder.numbered(self._data)
        for number in sizes.keys() - kept:
            self.folder.remove(file_name(self._data, number))
        self._part_sizes = {number: sizes.get(number, 0) for number in kept}

    def _ready_to_write(self) -> None:
        self.start()
        self._check_lock()

    def _check_lock(self) -> None:
        assert self._lock, "the folder is claimed first"
        self._lock.check()

    def _save(self, **changes: object) -> None:
        self._content.update(changes)
        identity = {"fingerprint": self._identity.fingerprint, "identity": self._identity.facts}
        self.folder.write_json("job.json", self._content | identity)
