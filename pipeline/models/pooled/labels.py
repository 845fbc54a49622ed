"""What the outputs of a sequence classifier mean, as its config tells."""

from typing import Any, Literal, NamedTuple


class Labels(NamedTuple):
    names: tuple[str, ...]
    # One label is right, or any number of them are, or the outputs are quantities.
    problem: Literal["single_label", "multi_label", "regression"]

    @property
    def are_unnamed(self) -> bool:
        """Whether they are only transformers' placeholders."""
        return all(name == f"LABEL_{index}" for index, name in enumerate(self.names))


def read_labels(config: Any) -> Labels | None:
    """None unless the checkpoint is a sequence classifier."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
        return None
    names = tuple(str(config.id2label.get(index, f"LABEL_{index}")) for index in range(config.num_labels))
    if config.problem_type == "multi_label_classification":
        return Labels(names, "multi_label")
    return Labels(names, "regression" if config.problem_type == "regression" or len(names) == 1 else "single_label")
