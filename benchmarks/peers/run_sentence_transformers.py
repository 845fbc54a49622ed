"""Times sentence-transformers on the job given as JSON on standard input, and prints the result as JSON."""

import json
import sys
import time
from typing import Any

from sentence_transformers import SentenceTransformer


def main(job: dict[str, Any]) -> None:
    model = SentenceTransformer(job["model"], device="cpu", backend=job["variant"])
    model.encode(job["warm_up"])
    seconds = []
    for size in job["batch_sizes"]:
        start = time.perf_counter()
        vectors = model.encode(job["texts"], batch_size=size)
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": seconds, "vectors": vectors.tolist()}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
