"""Runs a sweep. Each job is a process of its own, so none inherits another's memory or cache."""

import subprocess
import sys
from collections.abc import Sequence

import xxhash
from rich.console import Console

from pipeline.config.sweep import expand_sweep
from pipeline.errors import BrokenRun, Refusal
from pipeline.options import Options
from pipeline.tables.result_folder import ResultFolder

EXIT_CODES_BEST_FIRST = (0, 3, 2, 1)


def run_sweep(arguments: Sequence[str], config_dir: str | None, console: Console) -> int:
    jobs = expand_sweep(arguments, config_dir)
    output = next(job.options.output for job in jobs if isinstance(job.options, Options))
    arguments = [
        each for each in arguments if not each.lstrip("+").startswith(("output.overwrite=", "output.retry_failed="))
    ]
    name = xxhash.xxh3_64_hexdigest("\0".join(arguments).encode())[:10]
    folder = ResultFolder(output.path or f"outputs/sweep-{name}")
    # Speed settings are outside a job's fingerprint, so its old timings could pass for those of the new settings.
    earlier = folder.read_json("sweep.json")
    if earlier and earlier["arguments"] != arguments and not output.overwrite:
        raise Refusal(f"{folder.url} holds another sweep. Choose another output.path, or add output.overwrite=true.")
    command = [sys.executable, "-m", "pipeline", "--in-sweep", *(["--config-dir", config_dir] if config_dir else [])]

    entries: list[dict[str, object]] = []
    codes = []
    for number, job in enumerate(jobs):
        settings = " ".join(f"{key}={value}" for key, value in job.swept.items())
        console.print(f"\nJob {number + 1} of {len(jobs)}: {settings}", style="bold")
        codes.append(_run([*command, *map(str, job.arguments), f"output.path={folder.url}/{number}"]))
        entries.append({"folder": str(number), "settings": job.swept, "exit_code": codes[-1]})
        if folder.exists(f"{number}/job.json") or folder.exists("sweep.json") or codes[-1]:
            try:
                folder.write_json("sweep.json", {"arguments": arguments, "jobs": entries})
            except BrokenRun as error:
                raise (error if number else Refusal(str(error))) from None

    console.print(f"\n{codes.count(0)} of {len(jobs)} jobs succeeded.")
    if folder.exists("sweep.json"):
        console.print(f"Compare them with: python -m pipeline.report {folder.url}")
    return max(codes, key=EXIT_CODES_BEST_FIRST.index)


def _run(command: list[str]) -> int:
    # A session of its own, so that the job hears of an interruption once, from us.
    with subprocess.Popen(command, start_new_session=True, stdin=subprocess.DEVNULL) as process:
        try:
            code = process.wait()
        except BaseException:
            process.terminate()
            process.wait()
            raise
    return code if code in EXIT_CODES_BEST_FIRST else 1
