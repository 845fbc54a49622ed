"""Chooses the instruction set. An extension of one is faster at integer products, and gives the same bits."""

import logging

import prefold_native as native

from pipeline.errors import Refusal


def choose_instruction_set(wanted: str | None) -> str:
    available = native.instruction_sets()
    for extension, ordinary, agrees in native.extensions():
        if not agrees and (wanted == extension or (not wanted and ordinary == available[0])):
            logging.getLogger("prefold").warning(
                f"The {extension} kernels gave other numbers than the {ordinary} kernels in their check at load, so "
                f"this job uses {ordinary}. Please report this, with the names of your processor and compiler."
            )
            return ordinary
    if wanted and wanted not in available:
        raise Refusal(f"hardware.instruction_set={wanted}: this processor runs {', '.join(available)}.")
    return wanted or available[0]


def ordinary_set(instruction_set: str) -> str:
    """The instruction set whose bits this one gives."""
    return {extension: ordinary for extension, ordinary, _ in native.extensions()}.get(instruction_set, instruction_set)
