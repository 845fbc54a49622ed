"""Times llama.cpp's server on the job given as JSON on standard input, and prints the result as JSON."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import takewhile
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

from tenacity import Retrying, retry_if_exception_type, wait_fixed

HOST = "127.0.0.1"
open_url = build_opener(ProxyHandler({})).open


@contextmanager
def serving(job: dict[str, Any], folder: str) -> Iterator[str]:
    """A server of our own on a free port. Gives its address once the model is loaded."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    slots, longest = job["rows_in_flight"], max(map(len, [*job["prompts"], job["warm_up"]])) + job["tokens"] + 8
    options = {"model": job["model"], "host": HOST, "port": port, "threads": job["threads"], "parallel": slots}
    options |= {"ctx-size": slots * longest, "flash-attn": job["flash_attention"], "cache-ram": 0}
    options["slot-save-path"] = folder
    command = [
        job["llama_server"],
        "--offline",
        *(word for key, value in options.items() for word in (f"--{key}", value)),
    ]
    server, address = subprocess.Popen(list(map(str, command)), stdout=sys.stderr), f"http://{HOST}:{port}"
    try:
        until_up = Retrying(retry=retry_if_exception_type(OSError), wait=wait_fixed(0.2))
        until_up(lambda: server.poll() is None and open_url(f"{address}/health"))
        if server.poll() is not None:
            sys.exit("The server stopped before it was ready.")
        yield address
    finally:
        server.kill()
        server.wait()


def post(url: str, **body: Any) -> Any:
    try:
        return json.load(open_url(url, json.dumps(body).encode()))
    except HTTPError as error:
        sys.exit(f"{url} answered {error.read().decode()}")


def complete(address: str, slot: int, prompt: list[int], tokens: int) -> int:
    greedy = {"ignore_eos": True, "samplers": ["top_k"], "top_k": 1, "response_fields": ["tokens_predicted"]}
    return int(
        post(f"{address}/completion", prompt=prompt, n_predict=tokens, id_slot=slot, **greedy)["tokens_predicted"]
    )


def share_prefix(address: str, prompts: list[list[int]], slots: int) -> None:
    """Slots share nothing by themselves. So the rows' common prefix is computed once, and copied to each."""
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))
    if prefix := [column[0] for column in columns]:
        complete(address, 0, prefix, 1)
        for slot in range(slots):
            post(f"{address}/slots/{slot}?action={'restore' if slot else 'save'}", filename="prefix")


def generate(address: str, prompts: list[list[int]], tokens: int, slots: int) -> int:
    """A slot reuses its own last prompt, so each takes a run of neighbours from the sorted rows."""

    def fill(slot: int) -> int:
        run = prompts[slot * len(prompts) // slots : (slot + 1) * len(prompts) // slots]
        return sum(complete(address, slot, prompt, tokens) for prompt in run)

    share_prefix(address, prompts, slots)
    with ThreadPoolExecutor(slots) as pool:
        return sum(pool.map(fill, range(slots)))


def main(job: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder, serving(job, folder) as address:
        complete(address, 0, job["warm_up"], 4)
        start = time.perf_counter()
        generated = generate(address, job["prompts"], job["tokens"], job["rows_in_flight"])
        print(json.dumps({"seconds": time.perf_counter() - start, "generated_tokens": generated}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
