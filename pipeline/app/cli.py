"""The command line: flags, signals and exit codes. Slow imports wait until the flags have been parsed."""

import argparse
import gc
import os
import signal
import sys
import time
from types import FrameType

from pipeline.core.child_processes import end_with_parent
from pipeline.core.streams import ArgumentParser
from pipeline.errors import BrokenRun, EditedJob, Interrupted, PipelineError, first_line
from pipeline.quoting import python_command

HELP = """\
Prefold turns a dataset into a Parquet table of answers from a local model.

Examples:
  python -m pipeline                                   run the demo: subject lines for support tickets
  python -m pipeline dataset=reviews.csv prompt.template='Summarise, briefly: {{ review }}'
  python -m pipeline dataset=chats.jsonl model=smollm2_135m sampling.max_tokens=64
  python -m pipeline dag=classify dataset=tickets.csv prompt.template='{{ ticket }} Which team should answer?' \\
    'classify.choices=[billing,delivery,other]' evaluate.gold=team
  python -m pipeline dag=embed dataset=passages.csv model=minilm_l6
  python -m pipeline dataset=emails.csv prompt.file=extract.j2 sampling.json_schema=order.json
  python -m pipeline dataset=photos/ model=smolvlm_256m prompt.template='Describe this image.'
  python -m pipeline dataset=calls/ model=whisper_base
  python -m pipeline -m dataset=reviews.csv prompt.file=a.j2,b.j2    run one job for each prompt

Input (docs/options.md lists every option):
  dataset=              a CSV, Excel, text, JSON, Parquet or Arrow file, or a folder, glob or URL
  dataset.limit=        read only this many rows
  prompt.template=      a Jinja template that turns a row into a prompt, or prompt.file= to read it from a file
  prompt.system=        the system prompt
  prompt.thinking=      false turns a model's reasoning off

Model:
  model=                a Hugging Face Hub id, a folder, FILE.gguf, OWNER/REPO:Q4_K_M, or a preset:
                        smollm2_360m (default), smollm2_135m, smolvlm_256m, whisper_base, minilm_l6 and others
  model.precision=      full (default), or int16, int8 or int4 to round the weights for speed
  hardware=             auto (default), cpu, cuda, metal or mlx
  executor=             local (default), or ray to use several workers; see executor.address= and executor.workers=

Answers (docs/answers.md and docs/schemas.md):
  dag=                  the kind of job: generate (default), classify, score, embed, rerank, map_reduce and others
  sampling.max_tokens=  the maximum length of an answer, 256 tokens by default
  sampling.temperature= 0 (default) is greedy; see also sampling.top_p=, sampling.n= and sampling.stop=
  sampling.json_schema= a JSON Schema file that every answer must fit. The values go in the column `parsed`
  sampling.regex=       a regular expression that every answer must match
  classify.choices=     the labels for dag=classify, as a list or a file. Each row gets one, with its probability
  classify.method=      exact (default) scores every label; best finds the same winner faster; greedy may miss it
  evaluate.gold=        the column of right answers. The job adds the column `correct`, and prints its accuracy
  evaluate.pattern=     a regular expression that extracts the answer from a longer text before it is compared

Output:
  output.path=          the folder or URL for the results, by default under outputs/. Repeat a command to resume it
  output.export=        also write the table to this .csv, .xlsx or .jsonl file
  output.update=        true computes only the rows that are new or changed since the last run in that folder
  output.retry_failed=  true runs again only the rows that have an error
  dry_run=              true shows the first prompts and their token counts, without running the model
  estimate=             true runs a sample, and prints the time and memory that the whole job needs

Flags:
  -m, --multirun        run a sweep: one job for each combination of comma-separated values
  --config-dir FOLDER   add a folder of your own presets
  -h, --help            show this help

Other commands:
  python -m pipeline.report FOLDER...    compare jobs, and see which rows are wrong
  python -m pipeline.export FOLDER FILE  write a job's rows so far to a .csv, .xlsx or .jsonl file
  python -m pipeline.cache STORE         show the size of a cache.storage folder, or prune it

Exit codes:
  0 every row succeeded, 1 the job failed part-way, 2 the job was refused, 3 some rows have an error, 130 interrupted
"""


def main(argv: list[str]) -> int:
    parser = ArgumentParser("python -m pipeline", add_help=False, allow_abbrev=False)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("-h", "--help", action="store_true")
    parser.add_argument("--in-sweep", action="store_true")  # then the sweep, not the job, prints how to resume
    flags = parser.parse_intermixed_args(argv)
    if flags.help:
        print(HELP, end="")
        return 0

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, SIGHUP stays ignored.
        if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, _interrupt)
    try:
        if flags.in_sweep:
            end_with_parent()
        return _run(flags)
    except PipelineError as error:
        if flags.in_sweep and isinstance(error, EditedJob):
            print(f"{first_line(error)}\nIt is left as it is, and this job gets a new folder.")
            return error.exit_code_in_sweep
        print(f"Error: {error}", file=sys.stderr)
        if isinstance(error, BrokenRun) and error.has_overwritten and not flags.in_sweep:
            print(f"Finished rows are kept. This resumes:\n{_resume_command(argv, error)}", file=sys.stderr)
        return error.exit_code
    except MemoryError:
        options = "cache.device_size, scheduler.chunk_tokens or prefix_match.window_size"
        print(f"Error: out of memory. Lower {options}.", file=sys.stderr)
        return 1
    except Interrupted as interruption:
        if interruption.writes_nothing and not flags.in_sweep:
            print("\nInterrupted. Nothing was written.", file=sys.stderr)
        elif not flags.in_sweep:
            command = _resume_command(argv, interruption)
            print(f"\nInterrupted. Finished rows are kept. This resumes:\n{command}", file=sys.stderr)
        return interruption.exit_code


def _run(flags: argparse.Namespace) -> int:
    from pipeline.config.compose import load_options
    from pipeline.core import machine
    from pipeline.report.terminal import plain_console

    started_at = time.perf_counter() - machine.process_age()
    if flags.multirun:
        from pipeline.app.sweep import run_sweep

        return run_sweep(flags.overrides, flags.config_dir, plain_console())

    # Importing torch makes millions of objects that live for ever. Searching them for cycles takes seconds.
    gc.disable()
    options = load_options(flags.overrides, flags.config_dir)
    if flags.config_dir:
        sys.path.append(flags.config_dir)  # for the user's own stages
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    sys.setswitchinterval(machine.SWITCH_SECONDS)
    try:
        from pipeline.app.runner import run_job

        gc.freeze()
        gc.set_threshold(10_000, 100)  # transformers imports as many again when the model is opened
        gc.enable()
        return 3 if run_job(options, plain_console(), started_at).metrics["rows_failed"] else 0
    except Interrupted as interruption:
        interruption.writes_nothing = options.dry_run or options.estimate
        raise


def _interrupt(signal_number: int, frame: FrameType | None) -> None:
    signal.signal(signal_number, signal.SIG_DFL)  # a second one ends the process at once
    raise Interrupted(signal_number)


def _resume_command(argv: list[str], stop: BrokenRun | Interrupted) -> str:
    if stop.has_overwritten:  # a preset may have set output.overwrite, so leaving it out is not enough
        argv = [word for word in argv if not word.lstrip("+").startswith("output.overwrite=")]
        argv.append("output.overwrite=false")
    return python_command("pipeline", *argv)
