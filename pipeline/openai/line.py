"""One request line, read from a row's cells and checked."""

import json
import re
from dataclasses import dataclass
from typing import Any

from pipeline.errors import RowError, first_line
from pipeline.openai.keys import BODY, CHAT, PROMPT_KEY, RESPONSES, check, shown
from pipeline.openai.responses_api import KEY_NAMES, as_chat_body
from pipeline.prompts.chat.messages import Message
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tables.nulls import without_nulls

COLUMNS = ("custom_id", "method", "url", "body")
# A null in these is a value, and not a key left out.
_VERBATIM = ("parameters", "arguments", "chat_template_kwargs")


@dataclass(frozen=True)
class Line:
    custom_id: str
    url: str  # as OpenAI spells it
    body: dict[str, Any]  # that of /v1/responses is restated as a chat's

    @property
    def is_chat(self) -> bool:
        return self.url in (CHAT, RESPONSES)

    @property
    def prompts(self) -> list[Any]:
        """The line's prompts. Each is a conversation, a string or a list of token ids."""
        if self.is_chat:
            return [list(map(_for_template, self.body["messages"]))]
        given = self.body[PROMPT_KEY[self.url]]
        return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)

    def key(self, chat_key: str) -> str:
        """The name of a chat body's key in this line's own body, for error messages."""
        return f"body.{KEY_NAMES.get(chat_key, chat_key) if self.url == RESPONSES else chat_key}"


def read_line(cells: Cells) -> Line:
    """Parse and check a row's cells. Raises `RowError`."""
    custom_id, method, given_url, cell = map(cells.get, COLUMNS)
    if not isinstance(custom_id, str) or not custom_id:
        raise RowError(f"custom_id should be a string, but is {shown(custom_id)}")
    if method != "POST":
        raise RowError(f"method should be POST, but is {shown(method)}")
    # Azure's URLs have no /v1, and may name a deployment and a version.
    url = re.sub(r"^(/?openai(/deployments/[^/]+)?)?(/?v1)?/?|/?(\?.*)?$", "", str(given_url))
    if (url := f"/v1/{url}") not in BODY:
        raise RowError(f"url should be one of {', '.join(BODY)}, but is {shown(given_url)}")
    try:
        body = without_nulls(json.loads(cell) if isinstance(cell, str | bytes) else cell, _VERBATIM)
    except ValueError as error:
        raise RowError(f"body is not valid JSON: {first_line(error)}") from None
    except RecursionError:
        raise RowError("body is nested too deeply") from None
    check("body", body, BODY[url])
    _check_dependent_keys(body)
    return Line(custom_id, url, as_chat_body(body) if url == RESPONSES else body)


def _check_dependent_keys(body: dict[str, Any]) -> None:
    """Check the keys that are required or forbidden by the value of another."""
    for index, message in enumerate(body.get("messages", ())):
        if "content" not in message and not message.get("tool_calls"):
            raise RowError(f"body.messages[{index}].content is missing")
    if given := body.get("response_format"):
        name = "body.response_format.json_schema"
        if given["type"] == "json_schema" and "json_schema" not in given:
            raise RowError(f"{name} is missing")
        if given["type"] != "json_schema" and "json_schema" in given:
            raise RowError(f"{name} needs the type json_schema, and the type is {given['type']}")


def _for_template(message: Message) -> Message:
    """The message without its empty lists. Open models' templates call the developer role `system`."""
    role = "system" if message["role"] == "developer" else message["role"]
    return {key: value for key, value in message.items() if value != [] or key == "content"} | {"role": role}
