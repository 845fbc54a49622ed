"""A GPU's nominal rate of arithmetic. It comes from the GPU's properties, so it is the same in every run."""

CLOCK = 1.8e9  # about that of every recent GPU under load
# For each multiprocessor and cycle: 16-bit products on the tensor cores, by compute capability, and float32 ones.
TENSOR_FLOPS = {(8, 0): 2048, (9, 0): 4096, (10, 0): 8192, (10, 3): 8192}
OTHER_TENSOR_FLOPS, FLOAT32_FLOPS = 1024, 256


def peak_flops(capability: tuple[int, int], processors: int, dtype: str) -> float:
    per_cycle = FLOAT32_FLOPS if dtype == "float32" else TENSOR_FLOPS.get(capability, OTHER_TENSOR_FLOPS)
    return processors * per_cycle * CLOCK
