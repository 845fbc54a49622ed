"""Times OpenVINO GenAI on the job given as JSON on standard input, and prints the result as JSON."""

import json
import sys
import time
from typing import Any

import numpy as np
import openvino
import openvino_genai
from openvino_export import VARIANTS, exported


def generate(engine: Any, prompts: list[list[int]], tokens: int, rows_in_flight: int, paced: bool) -> int:
    """It looks for cached prefixes only when a row is added. So the first row, or if paced each, is prefilled first."""
    config = openvino_genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
    handles: list[Any] = []
    for number, prompt in enumerate(prompts):
        while handles and (paced or number == 1) and not handles[-1].can_read():
            engine.step()
        while (
            sum(handle.get_status() == openvino_genai.GenerationStatus.RUNNING for handle in handles) >= rows_in_flight
        ):
            engine.step()
        handles.append(engine.add_request(number, openvino.Tensor(np.array([prompt], np.int64)), config))
    while engine.has_non_finished_requests():
        engine.step()
    return sum(len(handle.read_all()[0].generated_ids) for handle in handles)


def main(job: dict[str, Any]) -> None:
    weights, properties = VARIANTS[job["variant"]]
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = True
    scheduler.cache_size = 4  # GB
    scheduler.max_num_seqs = job["rows_in_flight"]
    scheduler.max_num_batched_tokens = job["step_tokens"]
    folder = exported(job["model"], weights, job["scratch"], "text-generation-with-past", "openvino_model.xml")
    engine = openvino_genai.ContinuousBatchingPipeline(str(folder), scheduler, "CPU", properties)

    generate(engine, [job["warm_up"]], 4, 1, False)
    start = time.perf_counter()
    generated = generate(engine, job["prompts"], job["tokens"], job["rows_in_flight"], job["paced"])
    print(json.dumps({"seconds": time.perf_counter() - start, "generated_tokens": generated}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
