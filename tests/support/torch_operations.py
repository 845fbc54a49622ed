"""Counts the operations that torch runs. Those in `WAITING` make the host wait for the device."""

from collections import Counter

from torch.utils._python_dispatch import TorchDispatchMode

WAITING = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select", "repeat_interleave"}


class TorchOperations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        self.counts[operation.overloadpacket.__name__] += 1
        return operation(*arguments, **keywords or {})
