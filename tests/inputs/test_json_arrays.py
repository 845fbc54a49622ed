"""What the reader of JSON arrays accepts that a strict streaming parser would refuse or alter."""

import math

import pytest

from tests.inputs.saved import read, stored


def test_numbers_that_python_writes_are_read():
    rows, errors = read(stored("a.json", '[{"a": NaN}, {"a": -Infinity}, {"a": 1e400}]'))
    assert math.isnan(rows[0]["a"])
    assert (rows[1:], errors) == ([{"a": -math.inf}, {"a": math.inf}], [None] * 3)
    assert read(stored("b.json", f'[{{"a": {10**30 + 1}}}]'))[0] == [{"a": str(10**30 + 1)}]


@pytest.mark.parametrize("text", ['[{"a": 1}, {"a": 2},]', '[{"a": 1}]\ufeff[{"a": 2}]'])
def test_a_trailing_comma_and_joined_files_are_read(text):
    assert read(stored("a.json", text))[0] == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize("cell", [rb"\ud800x", rb"\udc00x", b"\xff"])
def test_text_that_is_not_unicode_fails_only_its_row(cell):
    rows, errors = read(stored("a.json", b'[{"a": "%b"}, {"a": "fine"}]' % cell))
    assert (rows, errors[1]) == ([{"a": None}, {"a": "fine"}], None)
    assert errors[0].startswith("item 1 of a.json is not valid Unicode")
