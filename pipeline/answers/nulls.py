from typing import Any


def without_nulls(value: Any) -> Any:
    """OpenAI takes null for a key that is left out, and Arrow gives each struct the keys of all the others."""
    if isinstance(value, list):
        return [without_nulls(each) if isinstance(each, dict) else each for each in value]
    if not isinstance(value, dict):
        return value
    constants = {key: value[key] for key in ("const", "enum") if value.get(key) is not None}  # of a schema
    kept = {key: constants.get(key) or without_nulls(each) for key, each in value.items() if each is not None}
    is_null_constant = "const" in value and kept.keys() <= {"title", "description"}
    return kept | {"const": None} if is_null_constant else kept
