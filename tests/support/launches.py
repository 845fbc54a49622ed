"""Watches what the torch backend would launch on a GPU, and stands in for a CUDA graph where there is none."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.support.torch_operations import WAITING

ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
FROM_THE_HOST = {"lift_fresh"}  # as in torch.tensor([1, 2])


class Launch(NamedTuple):
    name: str
    function: Callable
    arguments: tuple
    keywords: dict
    result: Any  # None for a Triton kernel

    @property
    def inputs(self):
        return tensors_in(self.arguments, self.keywords)

    @property
    def outputs(self):
        return tensors_in(self.result)


def tensors_in(*values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Launches(TorchDispatchMode):
    """Triton's kernels, and torch's operators other than views, in order. `launched` leaves out bare allocations."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @property
    def launched(self):
        return [call for call in self.calls if call.name not in ALLOCATIONS | FROM_THE_HOST]

    def watching(self):
        from triton.runtime import JITFunction

        run, stack = JITFunction.run, ExitStack()

        def launch(kernel, *arguments, **keywords):
            with _disable_current_modes():
                self.launch(Launch(kernel.fn.__name__, partial(run, kernel), arguments, keywords, None))

        stack.enter_context(patch.object(JITFunction, "run", launch))
        stack.enter_context(self)
        return stack

    def launch(self, call):
        result = call.function(*call.arguments, **call.keywords)
        self.calls.append(call._replace(result=result if isinstance(call.function, torch._ops.OpOverload) else None))
        return result

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name, keywords = operation.overloadpacket.__name__, keywords or {}
        # `reshape`, `to` and their like are a view or a copy, which only their parts tell.
        if operation.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return operation._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *arguments, **keywords)
        if (operation.is_view and name not in FROM_THE_HOST) or name == "_unsafe_view":
            return operation(*arguments, **keywords)
        return self.launch(Launch(name, operation, arguments, keywords, None))


class RecordedGraph(Launches):
    """As with a CUDA graph, a replay runs no Python of the model's: only the very launches, tensors and scalars that
    were recorded. Recording leaves memory as it was, and fails for work that waits for the host or copies from it.
    """

    def __init__(self):
        super().__init__()
        self._before = {}

    @classmethod
    def capture(cls, work):
        graph = cls()
        try:
            with graph.watching():
                work()
        finally:
            for storage, saved in graph._before.values():
                storage.copy_(saved)
        return graph.replay

    def launch(self, call):
        if call.name in WAITING | FROM_THE_HOST:
            raise RuntimeError(f"{call.name} is not permitted when a stream is capturing")
        for storage in (tensor.untyped_storage() for tensor in call.inputs):
            if storage.data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()
        return super().launch(call)

    def replay(self):
        for call in self.calls:
            if call.name in ALLOCATIONS:  # another graph of the pool may have left anything there
                call.result.untyped_storage().fill_(0xFF)
                continue
            results = tensors_in(call.function(*call.arguments, **call.keywords))
            for recorded, result in zip(call.outputs, results, strict=True):
                if recorded is not result:
                    recorded.copy_(result)
