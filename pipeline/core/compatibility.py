"""Changes of behaviour between releases. A result folder keeps the behaviour that it was begun with."""

from dataclasses import dataclass, field
from typing import NamedTuple

FIRST_VERSION, LATEST_VERSION = 1, 2


class Change(NamedTuple):
    """A change that gives other answers or columns than an earlier release did, for the same command."""

    since: int  # the first behaviour version that has it
    before: str  # what a job without it does
    option: str = ""  # the option that asks for it


JSON_WHITESPACE = Change(2, "writes JSON without whitespace", "sampling.json_whitespace=natural")
HUGGING_FACE_FEATURES = Change(
    2, "reads a file's ClassLabels as numbers, and its Image and Audio columns as plain data"
)
CHAT_COLUMNS = Change(2, "does not read the columns tools and chat_template_kwargs")
CHANNELS = Change(2, "does not separate this model's reasoning from its answer")
LABELS_AFTER_THOUGHT = Change(2, "scores its labels where the model may begin to think", "prompt.thinking=false")
LAYOUTS = Change(2, "ignores nested columns when it chooses the prompt's column")
CALLS_COLUMN = Change(2, "has no column tool_calls")
LEADING_SPACE = Change(2, "gives an answer under a regex or schema no leading space")
PROBABILITY_COLUMN = Change(2, "has no column choice_probability")
SENTENCE_MODULES = Change(2, "embeds without the pooling, layers and prompts that sentence-transformers saved")
MORE_MEDIA = Change(2, "gives this model no images, video or audio")
FLOAT16 = Change(2, "computes in bfloat16, which this chip emulates")
SHORT_SUMS = Change(2, "rounds its matrices as model.short_sums=false does, which is slower")
INTEGER_KV = Change(2, "attends in floats as cache.dtype=float16 does, which is slower")


@dataclass
class Behaviour:
    """The behaviour version of one job, and the changes that turned out to affect it."""

    version: int = LATEST_VERSION
    relevant: set[Change] = field(default_factory=set)

    def has(self, change: Change) -> bool:
        """Whether the job has this change. Ask only where it matters: the user gets a note on each one it lacks."""
        self.relevant.add(change)
        return self.version >= change.since

    def notes(self) -> list[str]:
        notes = []
        for change in sorted(self.relevant):
            if change.since > self.version:
                option = f"{change.option} and " if change.option else ""
                notes.append(
                    f"An earlier Prefold began this folder, so the job still {change.before}. "
                    f"For the new behaviour, give {option}output.overwrite=true or another output.path."
                )
        return notes
