"""A job's state in its result folder: it takes the lock, checks what can be resumed, and keeps job.json current."""

import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.core.compatibility import Behaviour
from pipeline.core.options import Options
from pipeline.errors import BrokenRun, Refusal
from pipeline.results.continuation import ADVICE, UPDATE_ADVICE, continued_job
from pipeline.results.folder import LINES, LOG, MEDIA_HASHES, UPDATE_JOURNAL, Lineage, ResultFolder, file_name
from pipeline.results.identity import MAX_TOKENS, UPDATABLE, Identity, folder_for
from pipeline.results.journal import Journal
from pipeline.results.lock import Lease, SystemLock, lock_folder
from pipeline.results.resume_state import ResumeState
from pipeline.results.row_hashes import RowHashes, read_hashes, write_hashes
from pipeline.results.rows_so_far import is_updating
from pipeline.results.update.state import Update
from pipeline.results.update.store import AnswerStore
from pipeline.tables.columns import ResultLayout


class JobDataset(Protocol):
    """What a record needs of `inputs.dataset.Dataset`. That package imports this one, to read results as datasets."""

    name: str
    rows: int
    behaviour: Behaviour

    def check_apart_from(self, result: ResultFolder, names: list[str]) -> None: ...
    def result_lineage(self, format: str, prefix: str) -> Lineage: ...


class RowHasher(Protocol):
    """What a record needs of `plan.row_identity.RowIdentity`."""

    answer_names: list[str]

    @property
    def of_dataset(self) -> RowHashes: ...
    def of_table(self, folder: ResultFolder, job: dict[str, Any], table: ResumeState) -> RowHashes: ...


class JobRecord:
    """Makes every write to a job's folder. The order is `claim`, `add_answers` and `add_part`, `finish`, `close`.

    An update adds its answers to `update` instead, and then calls `clear_for_update` before its first `add_part`.
    """

    def __init__(
        self,
        options: Options,
        config: dict[str, Any],
        identity: Identity,
        dataset: JobDataset,
        layout: ResultLayout,
        media_hashes: NDArray[np.uint64] | None,
        hasher: RowHasher,
        answer: str | None = None,
        arithmetic: str | None = None,
    ) -> None:
        """`media_hashes` has, for each row, a hash of the files that it names. `answer` is the DAG's last answer.

        `arithmetic` is that of the backend which computes the rows, if that is known.
        """
        self.folder = ResultFolder(folder_for(identity, options.output, dataset.name))
        self.resume_state = ResumeState(self.folder, layout)
        self.update: Update | None = None  # set by `claim` if the dataset has changed. Nothing is then resumed
        self.started = False
        self._hasher, self._limit = hasher, options.dataset.limit
        self._options, self._identity, self._layout = options.output, identity, layout
        self._dataset, self._rows, self._media_hashes = dataset, dataset.rows, media_hashes
        self._data = f"data.{layout.format}"
        self._stored: dict[str, Any] | None = None  # the job.json that this run goes on from
        self._part_sizes: dict[int, int] = {}  # of the parts that should be there, by number
        self._folder_lock: SystemLock | Lease | None = None
        self._write_lock = threading.RLock()
        self._content: dict[str, Any] = {
            "status": "running",
            "rows_done": 0,
            "rows_total": dataset.rows,
            "behaviour_version": dataset.behaviour.version,
            "answer": answer,
            "arithmetic": arithmetic,
            "config": config,
        }

    @property
    def earlier(self) -> ResumeState | Update:
        """The earlier runs' work. Both kinds count the rows that need not be computed, and the failed ones."""
        return self.update or self.resume_state

    @property
    def first_arithmetic(self) -> str | None:
        """The arithmetic that computed the folder's first rows, if it is known. A later run may have another."""
        return self._content.get("arithmetic")

    def claim(self) -> dict[str, Any] | None:
        """Lock the folder and find what is left to do, changing no row. Returns the metrics if the job is complete."""
        written = ["job.json", "metrics.json", file_name(self._data, 0)]
        if self._options.format == "openai":
            written.append(LINES)
        try:
            self._dataset.check_apart_from(self.folder, written)
            self._continued_job()  # a refusal need not wait for the lock
            self._folder_lock = lock_folder(self.folder)
            self.folder.check_is_ours()
            self._check_room_for_lines()
            stored = self._stored = self._continued_job()
            self._journal = Journal(self.folder, (stored or {}).get("fingerprint", self._identity.fingerprint))
            if stored:
                self._content |= {key: stored[key] for key in ("generation", "spare_bytes") if key in stored}
            metrics = self._go_on_from(stored) if stored else None
            if stored and self.earlier.rows_resumed:
                self._content["arithmetic"] = stored.get("arithmetic")
            if stored and metrics and self._options.update and not read_hashes(self.folder, stored["fingerprint"]):
                write_hashes(self.folder, self._hasher.of_dataset, stored["fingerprint"])  # for the next update
        except BrokenRun as error:
            raise Refusal(str(error)) from None
        if not metrics:
            _ = self._hasher.of_dataset  # a bad key is refused before the model loads
        return metrics

    def inspect(self) -> None:
        """Find what is left to do, as `claim` does, but with no lock, so that nothing may be written."""
        try:
            if stored := self._continued_job():
                self._journal = Journal(self.folder, stored["fingerprint"])
                self._go_on_from(stored)
        except BrokenRun as error:
            raise Refusal(str(error)) from None

    def start(self) -> None:
        """Make the first changes to the folder: clear it, or tidy it for resuming. Later calls do nothing."""
        with self._write_lock:
            if self.started:
                return
            self._check_lock()
            try:
                if not self._stored:
                    self.folder.clear()
                    self._save()
                    self._write_hashes()
                elif not self.update:  # an update leaves the old table alone until it has all its answers
                    self.folder.remove_own_lines()
                    self._save(rows_done=self.resume_state.rows_resumed)
                    self._remove_unusable_parts()
                    self._write_hashes()
            except BrokenRun as error:
                raise Refusal(f"{error}\nMake room there, or choose another output.path.") from None
            self.started = True

    def clear_for_update(self) -> None:
        """Replace the old table with an empty one of this job. Its answers must be in the update's store."""
        assert self._stored
        self._ready_to_write()
        self.folder.remove_own_lines()
        # Readers watch the generation. It changes before the old parts go, and again before the new ones come.
        generation = self._stored.get("generation", 0) + 1
        emptied = {"status": "running", "rows_done": 0, "generation": generation, "spare_bytes": 0}
        self.folder.write_json("job.json", self._stored | emptied)
        self.folder.clear(but=UPDATE_JOURNAL)
        self._journal = Journal(self.folder, self._identity.fingerprint)
        self._save(generation=generation + 1, spare_bytes=0)
        self._write_hashes()

    def add_answers(self, frames: Iterable[pa.Table], rows_done: int) -> None:
        with self._write_lock:
            self._ready_to_write()
            for frame in filter(len, frames):
                self._journal.append(frame)
            if rows_done < self._rows or self._journal.end:  # else they are all in parts, and `finish` says so
                self._save(rows_done=rows_done)

    def add_part(self, number: int, table: pa.Table, rows_in_parts: int) -> None:
        """Write one part. With it, the first `rows_in_parts` rows are all in parts, and can leave the journal."""
        self._ready_to_write()
        self.folder.write_part(number, table, self._layout.format)
        size = self.folder.size(file_name(self._data, number)) or 0
        with self._write_lock:
            self._part_sizes[number] = size
            self._journal.forget_before(rows_in_parts)

    def give_up(self, all_failed: bool) -> None:
        """Record that the job stopped on many failed rows. The rows are probably fine, so a rerun retries them."""
        with self._write_lock:
            self._check_lock()
            self._save(gave_up="with no answers" if all_failed else "with answers")

    def finish(self, metrics: dict[str, Any], lines: Iterable[bytes] | None = None) -> None:
        """Mark the job complete. `lines` become data.jsonl, and may be generated lazily from the finished parts."""
        lineage = self._dataset.result_lineage(self._layout.format, self._layout.prefix)
        self._ready_to_write()
        if changed := self.folder.numbered(self._data).items() ^ self._part_sizes.items():
            raise self.folder.damaged_part(min(changed)[0], self._layout.format)
        if lines is not None:
            with self.folder.writing(LINES) as stream:
                stream.writelines(line.removesuffix(b"\n") + b"\n" for line in lines)
                self._ready_to_write()
                self._check_room_for_lines()
                self._save(lines_bytes=stream.tell())
        self._journal.forget_before(self._rows)
        self.folder.write_json("metrics.json", metrics)
        data_bytes = sum(self._part_sizes.values())
        if self.update and self.update.spare_rows:
            self._content["spare_bytes"] = sum(self.folder.numbered(UPDATE_JOURNAL).values())
        self._save(status="complete", rows_done=self._rows, data_bytes=data_bytes, lineage=lineage._asdict())
        if self.update and not self.update.spare_rows:
            self.folder.remove_numbered(UPDATE_JOURNAL)

    def add_to_log(self, lines: str) -> None:
        """Append to the folder's log. A failure is ignored, since a full disk or a lost lock has its own message."""
        if self.started:
            with suppress(BrokenRun):
                self._check_lock()
                logged = (self.folder.read(LOG) or b"") if self._stored else b""
                self.folder.write(LOG, logged + lines.encode(errors="replace"))

    def close(self) -> None:
        lock, self._folder_lock = self._folder_lock, None
        if lock:
            lock.release()

    def _check_room_for_lines(self) -> None:
        if self._options.format == "openai" and self.folder.exists(LINES) and not self.folder.has_own_lines():
            raise BrokenRun(
                f"{self.folder.url}/{LINES} was not written by Prefold, or has been changed. "
                "Move it, or choose another output.path."
            )

    def _continued_job(self) -> dict[str, Any] | None:
        return continued_job(self.folder, self._identity, self._options)

    def _go_on_from(self, stored: dict[str, Any]) -> dict[str, Any] | None:
        """Returns the stored metrics if nothing is left to do."""
        if not self._is_update(stored):
            return self._resume(stored)
        self.update = self._plan_update(stored)
        return None

    def _is_update(self, stored: dict[str, Any]) -> bool:
        changed = self._identity.differences(Identity(stored["identity"]))
        is_begun = is_updating(self.folder)
        if self._options.update and UPDATABLE.issuperset(changed):
            return bool(changed or is_begun or self._changed_media().size)
        if is_begun and stored["status"] != "complete":
            raise Refusal(f"An update of {self.folder.url} was stopped. Finish it first, with output.update=true.")
        return False

    def _plan_update(self, stored: dict[str, Any]) -> Update:
        table = ResumeState(self.folder, self._layout)
        table.recover(self._journal.recover(), retry_failed=False)
        old = read_hashes(self.folder, stored["fingerprint"]) if table.end else RowHashes(np.empty(0, np.uint64))
        old = old or self._hasher.of_table(self.folder, stored, table)
        fingerprint = self._identity.kept_by_updates().fingerprint
        store = AnswerStore(self.folder, self._layout, self._hasher.answer_names, fingerprint, self._ready_to_write)
        update = Update(table, old, self._hasher.of_dataset, store, self._options.retry_failed or "gave_up" in stored)
        if self._limit == self._rows:  # a trial with dataset.limit must not drop the other rows' answers
            self._check_within_limit(max(table.end, store.end))
        return update

    def _resume(self, stored: dict[str, Any]) -> dict[str, Any] | None:
        """Recover the rows that earlier runs finished. Returns the stored metrics if nothing is left to do."""
        changed_media = self._changed_media()
        is_whole = stored["status"] == "complete" and stored["rows_total"] == self._rows
        is_whole = is_whole and stored["data_bytes"] == sum(self.folder.numbered(self._data).values())
        is_whole = is_whole and (self._options.format != "openai" or self.folder.has_own_lines())
        metrics = self.folder.read_json("metrics.json") if is_whole else None
        is_done = metrics and not (self._options.retry_failed and metrics["rows_failed"])

        state = self.resume_state
        state.recover(self._journal.recover(), self._options.retry_failed or "gave_up" in stored)
        self._check_within_limit(state.end)
        if (stale := changed_media[state.has_answer(changed_media)]).size:
            files = f"the media of row {stale[0]}, or its adapter"
            raise Refusal(
                f"{self.folder.url} holds another job. This one differs in: {files}.\n{ADVICE}\n{UPDATE_ADVICE}"
            )
        before = Identity(stored["identity"])
        if changed := self._identity.differences(before):
            if state.rows_in_parts < self._rows:
                raise Refusal(
                    f"{self.folder.url} is not finished, and a larger {MAX_TOKENS} is only for its failed rows. "
                    f"Finish it first, with {' '.join(f'{key}={before.facts[key]}' for key in changed)}."
                )
            self._identity = before
        return metrics if is_done and state.rows_in_parts == self._rows else None

    def _check_within_limit(self, rows_in_folder: int) -> None:
        if rows_in_folder > self._rows:
            raise Refusal(f"{self.folder.url} already has rows past dataset.limit={self._rows}. {ADVICE}")

    def _changed_media(self) -> NDArray[np.int64]:
        if self._media_hashes is None:
            return np.empty(0, np.int64)
        content = self.folder.read(MEDIA_HASHES) or b""
        before = np.frombuffer(content, "<u8", min(len(content) // 8, self._rows))
        return np.flatnonzero(before != self._media_hashes[: len(before)])

    def _remove_unusable_parts(self) -> None:
        """Remove the parts that are damaged, empty or out of place. Their rows are computed again."""
        kept = {span.number for span in self.resume_state.spans if span.on_disk}
        sizes = self.folder.numbered(self._data)
        for number in sizes.keys() - kept:
            self.folder.remove(file_name(self._data, number))
        self._part_sizes = {number: sizes.get(number, 0) for number in kept}

    def _ready_to_write(self) -> None:
        self.start()
        self._check_lock()

    def _write_hashes(self) -> None:
        if self._media_hashes is not None:
            self.folder.write(MEDIA_HASHES, self._media_hashes.astype("<u8").tobytes())
        write_hashes(self.folder, self._hasher.of_dataset, self._identity.fingerprint)

    def _check_lock(self) -> None:
        assert self._folder_lock, "the folder is claimed first"
        self._folder_lock.check()

    def _save(self, **changes: object) -> None:
        self._content.update(changes)
        identity = {"fingerprint": self._identity.fingerprint, "identity": self._identity.facts}
        self.folder.write_json("job.json", self._content | identity)
