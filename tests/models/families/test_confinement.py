"""What is particular to a family stays in pipeline/models/families."""

import ast
import re
from pathlib import Path

import pytest

from pipeline.models import families
from pipeline.models.families.encoders import ENCODER_FAMILIES

FAMILIES = Path(families.__file__).parent
ROOT = FAMILIES.parents[2]
MODEL_TYPES = {*families.TEXT_FAMILIES, *families.MEDIA_FAMILIES, *ENCODER_FAMILIES}
# "gpt" by itself is also a role in ShareGPT's chats.
NAMES = {re.match("gpt_oss|[a-z]+", model_type)[0].replace("_", ".?") for model_type in MODEL_TYPES}
NAMES = NAMES - {"bert"} | {r"\bbert\b"}  # not as in "NumberType"
ANY_NAME = re.compile("|".join(NAMES), re.IGNORECASE)


def mentions(source):
    """Identifiers that name a family, and one-word strings that do. Sentences may use a family as an example."""
    found = []
    for node in ast.walk(ast.parse(source)):
        words = (getattr(node, field, None) for field in ("id", "attr", "name", "arg", "module", "value"))
        found += [word for word in words if isinstance(word, str) and " " not in word and ANY_NAME.search(word)]
    return found


@pytest.mark.parametrize("source", ["spec.is_gemma", "kind == 'qwen3_moe'", "kind.startswith('deepseek')"])
def test_a_test_for_a_family_is_noticed(source):
    assert mentions(source)


def test_no_other_code_names_a_family():
    files = (file for package in ("pipeline", "stages") for file in (ROOT / package).rglob("*.py"))
    sources = {str(file): file.read_text() for file in files if FAMILIES not in file.parents}
    assert not {file: found for file, text in sources.items() if ANY_NAME.search(text) and (found := mentions(text))}
