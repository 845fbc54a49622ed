from dataclasses import fields
from typing import get_args, get_type_hints

from pipeline.core.options import DatasetOptions
from pipeline.inputs.formats.registry import FORMATS


def test_the_registry_agrees_with_the_dataset_options():
    names, _ = get_args(get_type_hints(DatasetOptions)["format"])
    assert set(get_args(names)) == set(FORMATS)
    taken = {option for format in FORMATS.values() for option in format.options}
    assert taken <= {field.name for field in fields(DatasetOptions)}


def test_no_suffix_belongs_to_two_formats():
    suffixes = [suffix for format in FORMATS.values() for suffix in format.suffixes]
    assert len(suffixes) == len(set(suffixes))
