from pipeline.backends.protocol import Backend
from pipeline.errors import Refusal
from pipeline.options import Options


def open_backend(options: Options) -> Backend:
    try:
        from pipeline.backends.cpu import CpuBackend
    except ModuleNotFoundError as error:
        raise Refusal(f"The native kernels are not built ({error}). Run `make setup` or `pip install .`.") from None
    return CpuBackend(options)
