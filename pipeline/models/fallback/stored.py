"""A weight that looks like a float32 tensor to transformers' modules, but stays in its checkpoint's dtype."""

import math
import mmap
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from torch.utils._pytree import tree_leaves, tree_map_only

SLICE_WEIGHTS = 2**18  # widened at once for a product, so that they stay in the processor's cache

# torch's functions, by name. The first kind needs no values, and the second only rearranges them.
DESCRIBING = {
    "shape",
    "dtype",
    "device",
    "ndim",
    "layout",
    "is_meta",
    "is_cuda",
    "is_sparse",
    "is_leaf",
    "grad",
    "grad_fn",
}
DESCRIBING |= {"size", "dim", "numel", "element_size", "is_floating_point", "is_contiguous", "__len__", "__hash__"}
DESCRIBING |= {"requires_grad", "requires_grad_", "new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"}
REARRANGING = {"__getitem__", "T", "mT", "t", "transpose", "permute", "view", "reshape", "flatten", "contiguous"}
REARRANGING |= {"cat", "stack", "chunk", "split", "unbind", "narrow", "squeeze", "unsqueeze", "clone"}


class StoredWeight(Tensor):
    """Any arithmetic on it widens what it needs and then lets that go, so the results are those of float32.

    It is read at each use until `hold` is called. So a weight that is never used, such as an encoder's, is never read.
    """

    read: Callable[[], Tensor]  # its values, in their stored type
    is_held: bool

    @classmethod
    def unread(cls, shape: tuple[int, ...], read: Callable[[], Tensor]) -> Self:
        # torch sees one NaN, so an operation that got past us could not give a plausible answer.
        weight = torch.tensor(math.nan, device="cpu").expand(shape).as_subclass(cls)
        weight.read, weight.is_held = read, False
        return weight

    @classmethod
    def of(cls, values: Tensor) -> Self:
        weight = cls.unread(values.shape, lambda: values)
        weight.is_held = True
        return weight

    def hold(self) -> None:
        """Read it into pages of its own. Those go back to the system when it is freed, as the heap's may not."""
        if not self.is_held:
            found = self.read()
            try:
                pages = mmap.mmap(-1, max(found.nbytes, found.itemsize), mmap.MAP_PRIVATE)
            except OSError:
                raise MemoryError from None
            values = torch.frombuffer(pages, dtype=found.dtype)[: found.numel()].view(found.shape).copy_(found)
            self.read, self.is_held = lambda: values, True

    def widened(self) -> Tensor:
        return self.read().float()

    def product(self, x: Tensor) -> Tensor:
        """`x` times the transpose of this matrix."""
        values = self.read()
        if values.dtype == torch.float32:
            return linear(x, values)
        # One buffer serves every slice. A new one for each would fragment the heap until it held the whole matrix.
        count, result = max(1, SLICE_WEIGHTS // values.shape[1]), x.new_empty(*x.shape[:-1], len(values))
        buffer = torch.empty_like(values[:count], dtype=torch.float32)
        for rows, outputs in zip(values.split(count), result.split(count, -1), strict=True):
            outputs.copy_(linear(x, buffer[: len(rows)].copy_(rows)))
        return result

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        is_property = function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_property else function.__name__
        if name in DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)
        if isinstance(first, StoredWeight):
            if _writes(function):
                return first._write(function, args[1:], kwargs)
            if name in ("data", "detach", "float") or (name == "to" and _stays(args[1:], kwargs)):
                return first
        if name in REARRANGING and all(map(_is_layout, tree_leaves((args, kwargs)))):
            return cls._rearranged(function, args, kwargs)
        if len(args) > 1 and isinstance(matrix := args[1], StoredWeight) and matrix.ndim == 2:
            if function is embedding:
                return embedding(args[0], matrix.read(), *args[2:], **kwargs).float()
            if function is linear and not kwargs:
                return matrix.product(args[0]) + sum(bias for bias in args[2:] if bias is not None)
            if name in ("matmul", "__matmul__") and not kwargs:
                return matrix.T.product(args[0])  # type: ignore[attr-defined]
        if name == "__getitem__" and isinstance(first, StoredWeight):
            return first.read()[args[1]].float()
        return _call(function, args, kwargs, StoredWeight.widened)

    @classmethod
    def _rearranged(cls, function: Any, args: Any, kwargs: Any) -> Any:
        """The result stays narrow. Until its parts are held it stays unread too, as experts do when they are fused."""

        def run() -> Any:
            return _call(function, args, kwargs, lambda weight: weight.read())

        if all(leaf.is_held for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, StoredWeight)):
            return tree_map_only(Tensor, cls.of, run())
        empty = _call(function, args, kwargs, lambda weight: torch.empty(weight.shape, device="meta"))
        if isinstance(empty, Tensor):
            return cls.unread(empty.shape, run)
        return tuple(cls.unread(part.shape, lambda at=at: run()[at]) for at, part in enumerate(empty))  # type: ignore[misc]

    def _write(self, function: Any, args: Any, kwargs: Any) -> Self:
        """Some models rescale a weight before their first pass. From then on it is held in float32."""
        if not hasattr(self, "_is_hf_initialized") and not isinstance(self, nn.Parameter):  # so it is only a view
            raise NotImplementedError("it changes a part of a weight in place")
        with torch.inference_mode(False):
            values = self.widened().clone()
        _call(function, (values, *args), kwargs, StoredWeight.widened)
        self.read, self.is_held = lambda: values, True
        return self


def _call(function: Any, args: Any, kwargs: Any, replace: Callable[[StoredWeight], Tensor]) -> Any:
    args, kwargs = tree_map_only(StoredWeight, replace, (args, kwargs))
    return function(*args, **kwargs)


def _writes(function: Any) -> bool:
    name = function.__name__
    is_in_place = name.endswith("_") and not name.endswith("__")
    return is_in_place or name in (
        "__set__",
        "__setitem__",
        "__iadd__",
        "__isub__",
        "__imul__",
        "__idiv__",
        "__itruediv__",
    )


def _stays(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether these arguments of `Tensor.to` leave a float32 tensor on the CPU as it is."""
    probe = torch.empty(0, device="cpu")
    return _call(Tensor.to, (probe, *args), kwargs, lambda _: probe) is probe


def _is_layout(argument: Any) -> bool:
    """Whether an argument is a stored weight, or only says where its numbers go."""
    if isinstance(argument, Tensor) and not isinstance(argument, StoredWeight):
        return argument.ndim == 0 and not argument.is_floating_point()
    return not isinstance(argument, torch.dtype)
