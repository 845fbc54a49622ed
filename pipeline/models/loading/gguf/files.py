"""A GGUF file, or the parts into which one was split."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from pipeline.errors import Refusal
from pipeline.models.loading.gguf.header import FIX, File, read_header
from pipeline.models.loading.gguf.tensors import stored_tensors
from pipeline.models.loading.sources import StoredTensor


class GgufFiles:
    """Its headers are read and checked at once. The metadata holds the whole vocabulary, so do not keep it for long."""

    def __init__(self, files: Sequence[File]) -> None:
        """`files` are all the parts, in order."""
        headers = [read_header(file) for file in files]
        self.metadata = headers[0].metadata
        self.entries = [entry for header in headers for entry in header.entries]
        for index, (file, header) in enumerate(zip(files, headers, strict=True)):
            self._check_part(file, header.metadata, index, len(files))
        for name, count in Counter(entry.name for entry in self.entries).items():
            if count > 1:
                raise Refusal(f"{files[0]} is damaged: the tensor {name} comes twice. {FIX}")

    def open(self) -> dict[str, StoredTensor]:
        """The tensors under GGUF's own names."""
        return {tensor.name: tensor for entry in self.entries for tensor in stored_tensors(entry)}

    def _check_part(self, file: File, metadata: dict[str, Any], index: int, parts: int) -> None:
        number, count = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if (number, count) != (index, parts):
            raise Refusal(
                f"By its name {file} is part {index + 1} of {parts}, and by its header it has the index "
                f"{number} among {count}. Keep the parts' names, which end like -00001-of-00002.gguf."
            )
        if (expected := metadata.get("split.tensors.count", len(self.entries))) != len(self.entries):
            raise Refusal(
                f"{file} is a part of a model with {expected} tensors, and the parts have {len(self.entries)}. "
                "Copy or download them all again."
            )
