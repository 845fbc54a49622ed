"""The tasks of a sequence classifier, whose own head gives its labels or its numbers."""

import math

import numpy as np
import pyarrow as pa

from pipeline.errors import Refusal, suggestion
from pipeline.models.pooled.head import Vector
from pipeline.models.pooled.labels import Labels
from pipeline.tasks.choices import Choices
from pipeline.tasks.classify import CHOICE, CHOICE_LOGPROBS, CHOICE_PROBABILITY
from pipeline.tasks.pooled import ClassifierTask
from pipeline.tasks.task import Sample, Task, TaskConfig, TaskSpec

CHOSEN_LABELS = pa.field("chosen_labels", pa.list_(pa.string()))
PREDICTION = "prediction"
HALF = math.log(0.5)


def classifier_task(config: TaskConfig, labels: Labels) -> Task:
    return Regress(config, labels) if labels.problem == "regression" else PickLabel(config, labels)


class PickLabel(ClassifierTask):
    def __init__(self, config: TaskConfig, labels: Labels) -> None:
        self._is_multi_label = labels.problem == "multi_label"
        self._outputs, notes = _outputs_of(config.choices, labels, config.checkpoint.name)
        fields = CHOICE, CHOICE_LOGPROBS, CHOICE_PROBABILITY, *[CHOSEN_LABELS] * self._is_multi_label
        groups, size = ("classify.choices", "classify.text_pair"), 4 * len(config.choices)
        super().__init__(config, TaskSpec(fields, CHOICE.name, option_groups=groups, answer_bytes=size, notes=notes))

    def values(self, outputs: Vector) -> Sample:
        logits, choices = outputs.astype(np.float64), self.config.choices
        best = int(logits[self._outputs].argmax())
        if self._is_multi_label:  # each label is a question of its own
            logprobs = -np.logaddexp(0, -logits[self._outputs])
            share = math.exp(logprobs[best])
            more = {CHOSEN_LABELS.name: [choices[at] for at in np.flatnonzero(logprobs > HALF)]}
        else:
            logprobs = (logits - np.logaddexp.reduce(logits))[self._outputs]
            share, more = 1 / np.exp(logprobs - logprobs[best]).sum(), {}
        values = {CHOICE_LOGPROBS.name: logprobs.tolist(), CHOICE_PROBABILITY.name: float(share), **more}
        return {CHOICE.name: choices[best], **values}


class Regress(ClassifierTask):
    def __init__(self, config: TaskConfig, labels: Labels) -> None:
        is_single, name = len(labels.names) == 1, config.checkpoint.name
        field = pa.field(PREDICTION, pa.float32() if is_single else pa.list_(pa.float32()))
        note = f"{name} gives a number and no label. If it judges a query with a document, use dag=rerank."
        notes = (note,) if is_single and not config.options.classify.text_pair else ()
        super().__init__(config, TaskSpec((field,), PREDICTION, option_groups=("classify.text_pair",), notes=notes))

    def values(self, outputs: Vector) -> Sample:
        return {PREDICTION: float(outputs[0]) if len(outputs) == 1 else outputs}


def _outputs_of(choices: Choices, labels: Labels, model: str) -> tuple[list[int], tuple[str, ...]]:
    """The index of each choice among the head's outputs, and a note if the labels have no names."""
    names, folded = labels.names, [name.casefold() for name in labels.names]
    if choices == names:
        note = f"{model} has no names for its labels. classify.choices gives them, in the order of its outputs."
        return list(range(len(names))), (note,) if labels.are_unnamed else ()
    unknown = [choice for choice in choices if choice.casefold() not in folded]
    if labels.are_unnamed and len(unknown) == len(choices) == len(names):
        return list(range(len(names))), ()
    if unknown:
        rename = f" To name them, give all {len(names)} in their order." if labels.are_unnamed else ""
        raise Refusal(
            f"{model} is a classifier with labels of its own, and {unknown[0]!r} is not one."
            f"{suggestion(unknown[0], names)} They are: {', '.join(names):.500}.{rename}"
        )
    outputs = [names.index(choice) if choice in names else folded.index(choice.casefold()) for choice in choices]
    if len(set(outputs)) < len(outputs):
        raise Refusal(f"classify.choices names one label of {model} twice.")
    return outputs, ()
