"""Watches the operations that torch runs. Those in `WAITING` make the host wait for the device."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

WAITING = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select", "repeat_interleave"}


class TorchOperations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*arguments, **keywords or {})


class LargestTensor(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if isinstance(result, torch.Tensor) and not operation.is_view and not operation._schema.is_mutable:
            self.largest = max(self.largest, result.nbytes)
        return result
