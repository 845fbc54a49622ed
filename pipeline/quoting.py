"""Makes text safe to print. A name from a dataset or a folder must not steer the terminal, or the user's shell."""

import os
import re
import shlex
import sys
from pathlib import Path

# Control characters but for tab and newline, those that reorder a line, and the bytes of a name that is not UTF-8.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """With each unsafe character spelled as in Python."""
    return UNSAFE.sub(lambda match: repr(match[0])[1:-1], text)


def python_command(module: str, *arguments: str) -> str:
    """The command that runs a module, quoted so that it can be pasted."""
    is_on_path = str(Path(sys.executable).parent) in os.get_exec_path()
    python = Path(sys.executable).name if is_on_path else sys.executable
    return " ".join(map(_quoted, [python, "-m", module, *arguments]))


def _quoted(word: str) -> str:
    """Plain quotes cannot spell an unsafe character. The $'...' of bash and zsh can."""
    if not UNSAFE.search(word):
        return shlex.quote(word)
    inner = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + UNSAFE.sub(lambda match: "".join(f"\\x{byte:02x}" for byte in os.fsencode(match[0])), inner) + "'"
