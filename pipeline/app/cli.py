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

EXAMPLES = """\
Prefold turns a dataset into a Parquet table of answers from a local model.

Examples:
  python -m pipeline                                   the demo: subject lines for support tickets
  python -m pipeline dataset=reviews.csv prompt.template='Summarise, briefly: {{ review }}'
  python -m pipeline dataset=chats.jsonl model=smollm2_135m sampling.max_tokens=64
  python -m pipeline dag=classify dataset=tickets.csv 'classify.choices=[billing,bug,other]'
  python -m pipeline dag=classify dataset=tickets.csv classify.choices=labels.txt evaluate.gold=label
  python -m pipeline dag=embed dataset=passages.csv model=minilm_l6
  python -m pipeline dataset=emails.csv prompt.file=extract.j2 sampling.json_schema=order.json
  python -m pipeline dataset=photos/ model=smolvlm_256m prompt.template='Describe this image.'
  python -m pipeline dataset=calls/ model=whisper_base
  python -m pipeline dataset=rows.jsonl dry_run=true   show the prompts and what they share
  python -m pipeline dataset=rows.jsonl estimate=true  the job's time and memory, from a sample
  python -m pipeline -m dataset=a.jsonl,b.jsonl hardware=cpu model.precision=full,int8
  python -m pipeline.report outputs/SWEEP              compare jobs, and see which rows are wrong
  python -m pipeline.export outputs/JOB answers.xlsx   the rows so far, for a spreadsheet

Common options (docs/options.md has them all):
  dataset=              a CSV, Excel, text, JSON, Parquet or Arrow file; a folder, glob or URL
  dataset.limit=        only the first rows
  model=                smollm2_360m (default), smolvlm_256m, smolvlm2_256m, whisper_base, a hub id or a folder;
                        or GGUF, as FILE.gguf or OWNER/REPO:Q4_K_M
  hardware=             auto (default), cpu, cuda, metal or mlx
  model.precision=      full (default), int16, int8 or int4
  prompt.template=      Jinja over the row's columns; also prompt.file= and prompt.system=
  prompt.thinking=      false keeps a reasoning model from thinking; also prompt.prefill= and prompt.tools=
  sampling.max_tokens=  256 by default; also .temperature, .top_p, .n, .stop and .logprobs
  dag=                  generate (default), classify, score, embed, rerank, map_reduce, embed_chunks and others
  executor=             local (default) or ray; also executor.address= and executor.workers=
  output.path=          a folder or URL; by default one under outputs/. The same command resumes there
  output.export=        also write a .csv, .xlsx or .jsonl file
  output.update=        true computes only the rows that are new since the last run there
  output.retry_failed=  true computes only the rows that have an error again

Labels, schemas and accuracy (docs/answers.md and docs/schemas.md):
  classify.choices=     with dag=classify, the labels: a list or a file. Each row gets one, with its probability
  classify.method=      exact (default) scores every label; best finds the same one sooner; greedy may miss it
  sampling.json_schema= a JSON Schema file. Every answer fits it, and becomes the typed column `parsed`
  sampling.regex=       a pattern that every answer matches
  evaluate.gold=        the column of right answers. Adds `correct`, and prints accuracy with its interval
  evaluate.pattern=     a regex that picks the answer out of a longer text

Exit codes: 0 every row succeeded, 1 broke off, 2 refused, 3 some rows have an error, 130 interrupted.

Flags:
  -m, --multirun        sweep over values that are divided by commas
  --config-dir FOLDER   add your own config groups
  -h, --help            show this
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
        print(EXAMPLES, end="")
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
        if "estimate=true" in argv and not flags.in_sweep:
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
    from pipeline.app.runner import run_job

    gc.freeze()
    gc.set_threshold(10_000, 100)  # transformers imports as many again when the model is opened
    gc.enable()
    return 3 if run_job(options, plain_console(), started_at).metrics["rows_failed"] else 0


def _interrupt(signal_number: int, frame: FrameType | None) -> None:
    signal.signal(signal_number, signal.SIG_DFL)  # a second one ends the process at once
    raise Interrupted(signal_number)


def _resume_command(argv: list[str], stop: BrokenRun | Interrupted) -> str:
    if stop.has_overwritten:  # a preset may have set output.overwrite, so leaving it out is not enough
        argv = [word for word in argv if not word.lstrip("+").startswith("output.overwrite=")]
        argv.append("output.overwrite=false")
    return python_command("pipeline", *argv)
