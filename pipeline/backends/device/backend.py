"""The former name of `sampler`, until a test that patches it has moved."""

import sys

from pipeline.backends.device import sampler

sys.modules[__name__] = sampler
