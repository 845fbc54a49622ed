"""One run of a job: its frozen plan, and beside it the state that changes while it runs."""

from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

from pipeline.core.options import Options
from pipeline.inputs.dataset import Dataset
from pipeline.inputs.reader import Chunk
from pipeline.plan.fingerprint import identity_of, row_file_hashes
from pipeline.plan.model_pool import Keeper, ModelPool
from pipeline.plan.pieces import PieceLimits
from pipeline.plan.plan import Output, Plan
from pipeline.plan.row_identity import RowIdentity
from pipeline.report.metrics import Metrics
from pipeline.results.job_record import JobRecord

ROW_OVERHEAD_BYTES = 256
BYTES_PER_TOKEN = 2  # of a text that is split, whose pieces are seldom full
# A window's files are all read before its first row runs, so it should hold thousands and not millions.
MEDIA_ROW_BYTES = 64 * 2**10


class Job:
    """What every stage is given. Stages are made before the plan, so they may read `plan` only once they run."""

    def __init__(self, options: Options, dataset: Dataset, started_at: float, kept: Keeper | None = None) -> None:
        prefix = dataset.prefix if options.output.prefix is None else options.output.prefix or None
        self.options = replace(options, output=replace(options.output, prefix=prefix))
        if options.media.enabled:
            self.options = replace(self.options, dataset=options.dataset.with_media(dataset.media_columns))
        self.dataset = dataset
        self.metrics = Metrics(started_at)
        self.models = ModelPool(kept)
        self.reads_folder = not (options.dry_run or options.estimate)  # to find the rows that are done
        self._plan: Plan | None = None

    def adopt(self, plan: Plan) -> None:
        assert self._plan is None, "a job is planned once"
        self._plan = plan
        self.metrics.stage_seconds |= {name: 0.0 for stage in plan.stages.values() for name in stage.node_names}

    @property
    def plan(self) -> Plan:
        assert self._plan, "planning has not finished"
        return self._plan

    @property
    def output(self) -> Output:
        assert self.plan.output, "only the driver of a cluster writes"
        return self.plan.output

    @cached_property
    def record(self) -> JobRecord:
        """The job's claim on its result folder."""
        plan, config = self.plan, asdict(self.options)
        config["hardware"]["dtype"], config["cache"]["dtype"] = plan.dtype, plan.cache_dtype
        identity, layout, files = identity_of(plan), self.output.layout, row_file_hashes(plan)
        rows = RowIdentity(plan, layout, files)
        arithmetic = plan.arithmetic if self.options.executor.backend == "local" else None  # workers have their own
        return JobRecord(
            self.options, config, identity, self.dataset, layout, files, rows, self.output.answer, arithmetic
        )

    def row_bytes(self, chunk: Chunk) -> int:
        """An estimate of what one of these rows takes of a window. Each sample has its own copy of the cells."""
        cells = chunk.rows.nbytes // len(chunk.rows)
        pieces = sum(cells // (BYTES_PER_TOKEN * tokens) for tokens in self._piece_tokens)
        return int(cells * self.output.layout.samples + (1 + pieces) * self._added_bytes_per_row)

    @cached_property
    def _piece_tokens(self) -> list[int]:
        return [PieceLimits(self.plan, stage).tokens for stage in self.plan.stages.values() if stage.plan.split]

    @cached_property
    def _added_bytes_per_row(self) -> int:
        """A row's prompts and answers may take far more memory than its cells."""
        tasks, samples = self.plan.tasks.values(), self.output.layout.samples
        templates = sum(len(task.prompts.source or "") + len(task.config.options.prompt.system or "") for task in tasks)
        if len(tasks) > 1:  # a later task has a prompt for each sample
            templates *= samples
        media = MEDIA_ROW_BYTES if any(task.config.loader for task in tasks) else 0
        return templates + media + samples * sum(ROW_OVERHEAD_BYTES + task.spec.answer_bytes for task in tasks)

    def load_models(self) -> None:
        """Load the weights and begin the run, unless another stage already has."""
        if self.metrics.ready_at is None:
            self.metrics.loading = [model.checkpoint.weights.restart_progress() for model in self.models.values()]
            engines = [model.load(self.plan, len(self.models)) for model in self.models.values()]
            self.begin()
            self.metrics.mark_ready(engines, self.models.backends)

    def summary(self) -> dict[str, Any]:
        """The metrics. Under Ray it is the workers that loaded the model and so know its route."""
        model = self.models.first
        return self.metrics.summary(model.backend, self.metrics.cluster.get("route") or model.route.name)

    def begin(self) -> None:
        """Start writing to the folder. This waits for the models, so that a refused one costs no earlier result."""
        if self.plan.output and not self.options.estimate:  # a cluster's worker has no output
            self.record.start()
