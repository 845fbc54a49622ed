"""Makes the report on some result folders, and writes its page and its summary."""

import html
import io
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from pipeline.errors import Refusal
from pipeline.report.findings import Findings
from pipeline.report.page import render_page
from pipeline.report.summary import JobSummary, gather_all, summary_table
from pipeline.results.folder import ResultFolder


@dataclass(frozen=True)
class Report:
    """What `pipeline.compare` returns. A notebook shows it as the page."""

    path: str  # the folder with report.html and summary.parquet
    verdict: list[str]
    warnings: list[str]
    summary: pa.Table = field(repr=False)
    page: str = field(repr=False)
    jobs: list[JobSummary] = field(repr=False)

    def _repr_html_(self) -> str:
        """The page in an iframe, which keeps its styles apart from the notebook's."""
        return (
            f'<iframe sandbox srcdoc="{html.escape(self.page)}" style="width: 100%; height: 40rem; border: 0"></iframe>'
        )


def build_report(urls: Sequence[str], output: str | None = None) -> Report:
    """By default one folder gets its own report, and several get a folder that is named after them."""
    if not urls:
        raise Refusal("Give at least one result, or the folder of a job or a sweep.")
    folders = [ResultFolder(url) for url in urls]
    jobs = gather_all(folders)
    findings, summary = Findings(jobs), summary_table(jobs)
    title = ", ".join(dict.fromkeys(job.source for job in jobs)) or folders[0].path.rpartition("/")[2]
    page = render_page(title, jobs, findings)

    name = xxhash.xxh3_64_hexdigest(repr([folder.path for folder in folders]).encode())[:10]
    target = ResultFolder(output or (urls[0] if len(urls) == 1 else f"outputs/report-{name}"))
    pq.write_table(summary, stored := io.BytesIO())
    target.write("summary.parquet", stored.getvalue())
    target.write("report.html", page.encode())
    return Report(target.url, findings.verdict, findings.warnings, summary, page, jobs)
