"""Divides a long sweep into a sample, which CI runs, and the rest, which `make test-exhaustive` runs."""

import pytest


def sampled(cases, every, costly=()):
    sample = [case for case in cases if case not in costly][::every]
    return [case if case in sample else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]
