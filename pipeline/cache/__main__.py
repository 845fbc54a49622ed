"""Shows the size of the KV cache in a cache.storage folder, and prunes it."""

import sys

from pipeline.cache.tiers.store_folder import File, StoreFolder
from pipeline.core.options import parse_size
from pipeline.core.streams import ArgumentParser, survive_write_errors
from pipeline.errors import BrokenRun, PipelineError, Refusal, first_line
from pipeline.quoting import escaped


def size(text: str) -> int:
    return int(str(parse_size(text)))


def tend(url: str, limit: int | None) -> None:
    """Print the size of a store, after pruning it to `limit` bytes if that is given."""
    folder = StoreFolder(url)
    try:
        if not folder.exists():
            raise Refusal(f"{url} holds no cache. Name the folder that was given as cache.storage.")
        files = folder.files()
        if limit is not None:
            removed = folder.prune(files, limit)
            print(f"Removed {_described(removed)}.")
            files = list(set(files) - set(removed))
    except OSError as error:
        raise BrokenRun(f"{url}: {first_line(error)}") from None
    print(f"{escaped(url)} holds {_described(files)}.")


def _described(files: list[File]) -> str:
    entries, mebibytes = sum(bool(file.name) for file in files), sum(file.size for file in files) / 2**20
    return f"{entries:,} {'entry' if entries == 1 else 'entries'}, {mebibytes:,.1f} MiB"


if __name__ == "__main__":
    survive_write_errors()
    parser = ArgumentParser("python -m pipeline.cache", description=__doc__)
    parser.add_argument("store", help="a folder or URL")
    parser.add_argument("--prune", type=size, metavar="SIZE", help="keep at most this much, such as 10GiB or 0")
    arguments = parser.parse_args()
    try:
        tend(arguments.store, arguments.prune)
    except PipelineError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
