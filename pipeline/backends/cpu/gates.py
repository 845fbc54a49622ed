"""The gates that no kernel fuses into a product, in NumPy.

Stored KV and released results depend on the order of these operations and on NumPy's `exp`, so both must stay.
"""

import numpy as np

from pipeline.backends.host_sampling import Floats
from pipeline.backends.specs import GELU_TANH, Activation, ClampedSwiglu

BAND_BYTES = 128 * 2**10  # a band of rows takes several passes, so it should stay in L2 with its inputs


def gate(x: Floats, activation: Activation, values: Floats) -> Floats:
    result = np.empty(values.shape, np.float32)
    rows = max(1, BAND_BYTES // (4 * values.shape[1]))
    with np.errstate(all="ignore"):  # a row that is not finite fails later, by itself
        for start in range(0, len(x), rows):
            band = slice(start, start + rows)
            _gate_band(x[band], activation, values[band], result[band])
    return result


def _gate_band(x: Floats, activation: Activation, values: Floats, out: Floats) -> None:
    """Every activation is a quotient by 1 + exp(z), so `out` first gets z."""
    if isinstance(activation, ClampedSwiglu):
        x, values = np.minimum(x, activation.limit), values.clip(-activation.limit, activation.limit) + 1
        np.multiply(x, -activation.alpha, out=out)
    elif activation == "gelu_tanh":
        np.multiply(x, -GELU_TANH[1], out=out)
        out *= x
        out -= GELU_TANH[0]
        out *= x
    else:
        np.negative(x, out=out)
    np.exp(out, out=out)
    out += 1
    np.divide(1 if activation == "sigmoid" else x, out, out=out)
    out *= values
