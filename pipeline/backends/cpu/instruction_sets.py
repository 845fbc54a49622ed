"""Chooses the instruction set. An extension of one computes the same integer products faster."""

import logging

import prefold_native as native

from pipeline.errors import Refusal


def choose_instruction_set(wanted: str | None) -> str:
    available = native.instruction_sets()
    if wanted and wanted not in available:
        raise Refusal(f"hardware.instruction_set={wanted}: this processor runs {', '.join(available)}.")
    chosen = wanted or available[0]
    extension = native.extensions().get(chosen)
    if extension and not extension.passes_check():
        logging.getLogger("prefold").warning(
            f"The {chosen} kernels gave other numbers than the {extension.ordinary} kernels in their check at load, so "
            f"this job uses {extension.ordinary}. Please report this, with the names of your processor and compiler."
        )
        return extension.ordinary
    return chosen


def ordinary_set(instruction_set: str) -> str:
    """The base instruction set that gives the same bits as this one, apart from `model.short_sums`."""
    extension = native.extensions().get(instruction_set)
    return extension.ordinary if extension else instruction_set
