"""Triton with no GPU: its interpreter, and its compiler for a GPU that is not there."""

import importlib.util
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest

from pipeline.backends.torch import kernels
from tests.support.tools import require


def require_triton():
    if sys.platform != "linux":
        pytest.skip("Triton is built for Linux only")
    require(importlib.util.find_spec("triton") is not None, "Triton")


@contextmanager
def interpreted():
    """As `TRITON_INTERPRET=1`, which Triton itself reads only as it is imported. bfloat16 comes out wrong."""
    require_triton()
    import triton.language as tl
    from triton.runtime import JITFunction, interpreter

    for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."):
        importlib.import_module(module.name)  # first, so that other tests can compile them
    twin = cache(interpreter.InterpretedFunction)
    # Patching the language again at each call, and checks of overflow that are never read, take 40% of the time.
    body, builder = cache(lambda function: twin(function).rewrite()), interpreter.interpreter_builder
    splat = builder.create_splat

    def splat_flags_as_flags(shape, scalar):
        """The interpreter gives a comparison its operands' type, and in Triton 3.9 refuses that as a mask."""
        return splat(shape, interpreter.TensorHandle(scalar.data, tl.int1) if scalar.data.dtype == bool else scalar)

    language = interpreter._patch_lang(tl.sum.fn)  # a call of such a function would leave the language patched
    try:
        with (
            patch.dict(os.environ, TRITON_INTERPRET="1"),
            np.errstate(all="ignore"),  # as a GPU, which gives inf or NaN in silence
            patch.object(JITFunction, "run", lambda kernel, *given, **named: twin(kernel.fn).run(*given, **named)),
            patch.object(JITFunction, "__call__", lambda kernel, *given, **named: body(kernel.fn)(*given, **named)),
            patch.object(builder, "options", replace(builder.options, sanitize_overflow=False)),
            patch.object(builder, "create_splat", splat_flags_as_flags),
        ):
            yield
    finally:
        language.restore()


class Compiled(NamedTuple):
    name: str
    shared_bytes: int
    registers: int
    spilled_bytes: int
    ptx: str


@contextmanager
def compiled_for(capability):
    """A launch is specialised and compiled as on that GPU, and does not run. Gives a list that collects the kernels."""
    require_triton()
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    compiled, run = [], JITFunction.run
    absent = SimpleNamespace(
        get_current_device=lambda: f"sm{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def compile_only(kernel, *given, warmup, **named):
        compiled.append(_described(run(kernel, *given, warmup=True, **named)))

    with patch.object(driver, "_active", absent), patch.object(JITFunction, "run", compile_only):
        yield compiled


def assert_fit(compiled):
    """Within the shared memory of sm89, which has the least, and with no spills and no TF32."""
    misfits = {
        kernel[:4]
        for kernel in compiled
        if kernel.spilled_bytes or kernel.shared_bytes > 99 * 2**10 or "tf32" in kernel.ptx
    }
    assert not misfits, misfits


def _described(kernel):
    from triton import knobs

    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder) / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
    registers, spilled = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Compiled(kernel.name, kernel.metadata.shared, registers, spilled, kernel.asm["ptx"])
