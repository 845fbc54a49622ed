"""Warnings about a schema: what is ignored, what is only checked after generating, and where each part is."""

from pipeline.errors import suggestion
from pipeline.tasks.constraints.schema.keywords import ANNOTATIONS, CHECKED, ENFORCED, Schema

MAX_NAMES = 12  # in one warning

_HINTS = {
    "nullable": ' To allow null, list it as a type: ["string", "null"].',
    "additionalItems": " It applies only beside a list of `items`.",
}


class Diagnostics:
    """Collects the warnings about one schema. Each keyword is reported at the first place that has it."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[Schema, str]] = {}  # by id. The schema is kept so that no other gets that id
        self._ignored: dict[str, tuple[str, str]] = {}  # the place, and a hint
        self._checked: dict[str, str] = {}

    def place(self, normalized: Schema, at: str) -> None:
        self._places[id(normalized)] = normalized, at

    def where(self, normalized: Schema) -> str:
        """The JSON pointer, in the user's schema, of a part of the normalised one."""
        return self._places[id(normalized)][1] if id(normalized) in self._places else "#"

    def ignore(self, name: str, at: str, hint: str) -> None:
        self._ignored.setdefault(name, (at, hint))

    def ignore_unknown(self, keyword: str, at: str) -> None:
        if repr(keyword) not in self._ignored:  # finding a suggestion is slow
            known = () if keyword == "id" else (*ENFORCED, *CHECKED, *sorted(ANNOTATIONS), "additionalItems")
            self.ignore(repr(keyword), at, _HINTS.get(keyword) or suggestion(keyword, known))

    def check_afterwards(self, keyword: str, at: str) -> None:
        self._checked.setdefault(repr(keyword), at)

    def warnings(self) -> list[str]:
        """Sentences for the log. A likely mistake gets one of its own."""
        warnings: list[str] = []
        others: dict[str, str] = {}
        for name, (at, hint) in self._ignored.items():
            if hint and len(warnings) < MAX_NAMES:
                warnings.append(f"in the schema, {name} at {at} is ignored.{hint}")
            else:
                others[name] = at
        if others:
            warnings.append(f"these parts of the schema constrain nothing, and are ignored: {_listed(others)}.")
        if self._checked:
            warnings.append(
                "these parts of the schema are checked after generating, and a breach fails its row: "
                f"{_listed(self._checked)}."
            )
        return warnings


def _listed(places: dict[str, str]) -> str:
    named = ", ".join(f"{name} at {at}" for name, at in list(places.items())[:MAX_NAMES])
    return f"{named} and {len(places) - MAX_NAMES} more" if len(places) > MAX_NAMES else named
