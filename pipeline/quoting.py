"""Makes text safe to print, so that a name from a dataset or a folder cannot control the terminal or the shell."""

import os
import re
import shlex
import sys
from pathlib import Path

# Control characters except tab and newline, bidirectional controls, and the surrogates that stand for bad bytes.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escaped(text: str) -> str:
    """The text with each unsafe character written as a Python escape."""
    return UNSAFE.sub(lambda match: repr(match[0])[1:-1], text)


def printable(text: str, keep: str = "\n\t") -> str:
    """Stricter than `escaped`: every invisible character, except those in `keep`, is written as an escape."""
    return "".join(letter if letter.isprintable() or letter in keep else repr(letter)[1:-1] for letter in text)


def python_command(module: str, *arguments: str) -> str:
    """The command that runs a module, quoted so that it can be pasted."""
    is_on_path = str(Path(sys.executable).parent) in os.get_exec_path()
    python = Path(sys.executable).name if is_on_path else sys.executable
    return " ".join(map(_quoted, [python, "-m", module, *arguments]))


def _quoted(word: str) -> str:
    """Quote a word for the shell. An unsafe character needs the $'...' form of bash and zsh."""
    if not UNSAFE.search(word):
        return shlex.quote(word)
    inner = word.replace("\\", "\\\\").replace("'", "\\'")
    return "$'" + UNSAFE.sub(lambda match: "".join(f"\\x{byte:02x}" for byte in os.fsencode(match[0])), inner) + "'"
