"""The entry point of `python -m pipeline`."""

import sys

from pipeline.app.cli import main
from pipeline.core.streams import survive_write_errors

if __name__ == "__main__":
    survive_write_errors()
    sys.exit(main(sys.argv[1:]))
