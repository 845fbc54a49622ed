"""Chooses how a job reads its dataset. A PDF is read as images if the job can take them, and otherwise as text."""

import logging
from collections.abc import Callable
from dataclasses import replace

from pipeline.core.options import DatasetOptions
from pipeline.dag.stage import Operator
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.plan.job import Job
from pipeline.plan.row_identity import columns_read

Planned = tuple[Job, list[Operator]]

AS_DOCUMENTS = (
    "Note: the job reads the text of each document, as with dataset.format=documents. "
    "To show a vision model the pages of a PDF, set dataset.format=media."
)


def read_and_plan(options: DatasetOptions, plan: Callable[[Dataset], Planned]) -> Planned:
    """Read the dataset, plan the job on it, and log the reader's notes.

    Only planning shows whether the job takes images. So if it refuses a folder of PDFs as media, the job is planned
    again on their text.
    """
    dataset = Dataset(options)
    notes = dataset.notes
    try:
        return plan(dataset)
    except Refusal as as_media:
        if not dataset.may_be_documents:
            raise
        try:
            documents = Dataset(replace(options, format="documents"))
            job, operators = plan(documents)
        except Refusal as as_text:
            if str(as_text) == str(as_media):
                raise
            raise Refusal(f"Read as media: {as_media} Read as documents: {as_text}") from None
        if (columns := columns_read(job.plan)) is not None and "text" not in columns:
            raise Refusal(f"{as_media} To use the text of each document, put {{{{ text }}}} in the prompt.") from None
        notes = [AS_DOCUMENTS, *documents.notes]
        return job, operators
    finally:
        for note in notes:
            logging.getLogger("prefold").warning(note)
