"""Writes the finished rows of a job, which may still be running, to a .csv, .xlsx or .jsonl file."""

import sys

from pipeline.core.streams import ArgumentParser, survive_write_errors
from pipeline.errors import PipelineError
from pipeline.quoting import escaped
from pipeline.report import log  # noqa: F401 (it escapes the control characters in warnings)
from pipeline.report.counts import counted
from pipeline.results.export import ExportFile
from pipeline.results.folder import ResultFolder
from pipeline.results.rows_so_far import stored_job


def main(argv: list[str]) -> int:
    parser = ArgumentParser("python -m pipeline.export", description=__doc__)
    parser.add_argument("folder", help="the folder or URL of a result")
    parser.add_argument("file", help="a path or URL; a file that is there is replaced")
    arguments = parser.parse_args(argv)
    try:
        folder = ResultFolder(arguments.folder)
        job, rows = stored_job(folder), ExportFile(arguments.file).write(folder)
    except PipelineError as error:
        print(f"Error: {error}", file=sys.stderr)
        return error.exit_code
    rest = "" if job["status"] == "complete" else f" The job is not finished: its dataset has {job['rows_total']:,}."
    print(f"Wrote {counted(rows)} to {escaped(arguments.file)}.{rest}")
    return 0


if __name__ == "__main__":
    survive_write_errors()
    sys.exit(main(sys.argv[1:]))
