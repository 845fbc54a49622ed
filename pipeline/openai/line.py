"""One request line, read from a row's cells and checked."""

import json
from dataclasses import dataclass
from typing import Any

from pipeline.answers.nulls import without_nulls
from pipeline.errors import RowError, first_line
from pipeline.openai import keys
from pipeline.openai.keys import CHAT, PROMPT_KEY, check, shown
from pipeline.prompts.built import Cells
from pipeline.prompts.messages import Message

COLUMNS = ("custom_id", "method", "url", "body")


@dataclass(frozen=True)
class Line:
    custom_id: str
    url: str
    body: dict[str, Any]

    @property
    def prompts(self) -> list[Any]:
        """Each is a conversation, a string or a list of token ids."""
        given = self.body[PROMPT_KEY[self.url]]
        if self.url == CHAT:
            return [list(map(_for_template, given))]
        return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)


def read_line(cells: Cells) -> Line:
    """Raises `RowError`."""
    custom_id, method, url, cell = map(cells.get, COLUMNS)
    if not isinstance(custom_id, str) or not custom_id:
        raise RowError(f"custom_id should be a string, but is {shown(custom_id)}")
    if method != "POST":
        raise RowError(f"method should be POST, but is {shown(method)}")
    if not isinstance(url, str) or url not in keys.BODY:
        raise RowError(f"url should be one of {', '.join(keys.BODY)}, but is {shown(url)}")
    body = _read_body(cell)
    check("body", body, keys.BODY[url], needs=(PROMPT_KEY[url],))
    for index, message in enumerate(body.get("messages", ())):
        _check_message(f"body.messages[{index}]", message)
    if "response_format" in body:
        _check_format("body.response_format", body["response_format"])
    return Line(custom_id, url, body)


def _read_body(cell: Any) -> Any:
    try:
        return without_nulls(json.loads(cell) if isinstance(cell, str | bytes) else cell)
    except ValueError as error:
        raise RowError(f"body is not valid JSON: {first_line(error)}") from None
    except RecursionError:
        raise RowError("body is nested too deeply") from None


def _check_message(name: str, message: Any) -> None:
    check(name, message, keys.MESSAGE, needs=("role", "content"))
    for index, part in enumerate(message["content"] if isinstance(message["content"], list) else ()):
        check(f"{name}.content[{index}]", part, keys.PART, needs=("type",))
        if isinstance(part.get("image_url"), dict):
            check(f"{name}.content[{index}].image_url", part["image_url"], keys.IMAGE_URL, needs=("url",))


def _check_format(name: str, given: dict[str, Any]) -> None:
    has_schema = given.get("type") == "json_schema"
    check(name, given, keys.RESPONSE_FORMAT, needs=("type", "json_schema") if has_schema else ("type",))
    if has_schema:
        check(f"{name}.json_schema", given["json_schema"], keys.JSON_SCHEMA, needs=("schema",))
    elif "json_schema" in given:
        raise RowError(f"{name}.json_schema needs the type json_schema, and the type is {given['type']}")


def _for_template(message: Message) -> Message:
    """Open models know the developer as the system."""
    role = "system" if message["role"] == "developer" else message["role"]
    return {key: message[key] for key in ("content", "name") if key in message} | {"role": role}
