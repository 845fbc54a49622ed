"""Headers against the gguf package's reader, and what is said of damaged ones."""

import random
import struct
import tracemalloc
from contextlib import suppress

import gguf
import pytest

from pipeline.core.options import ModelOptions
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.loading.gguf.header import read_header

TENSOR = "blk.1.ffn_up.weight"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def opened(path):
    return Checkpoint(ModelOptions(str(path)))


def overwrite(path, after, skipped, layout, *numbers):
    """Put numbers into a file, some bytes past a name."""
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, content.index(after.encode()) + len(after) + skipped, *numbers)
    path.write_bytes(content)


def test_a_header_is_read_as_the_package_reads_it(save):
    path = save(changes={"a.flags": [True, False], "a.negative": -3, "a.real": 0.1, "a.text": "é\0"})
    reader, (metadata, entries) = gguf.GGUFReader(path), read_header(path)
    assert metadata == {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert [(entry.name, entry.shape[::-1], entry.type, entry.offset, entry.nbytes) for entry in entries] == [
        (tensor.name, tuple(tensor.shape), tensor.tensor_type, tensor.data_offset, tensor.n_bytes)
        for tensor in reader.tensors
    ]


@pytest.mark.parametrize(
    ("after", "skipped", "layout", "number", "message"),
    [
        ("GGUF", -4, "<I", 0, "not a GGUF file"),
        ("GGUF", 0, "<I", 1, "version 1 of GGUF"),
        ("GGUF", 0, ">I", 3, "big-endian"),
        ("GGUF", 4, "<Q", 2**60, "header claims"),
        ("GGUF", 12, "<Q", 2**60, "header claims"),
        ("GGUF", 20, "<Q", 2**60, "metadata runs past the end"),
        ("tokenizer.ggml.tokens", 0, "<I", 99, "tokens' has values of the type 99"),
        ("tokenizer.ggml.tokens", 8, "<Q", 2**40, "tokens' claims"),
        ("tokenizer.ggml.token_type", 8, "<Q", 2**21, "token_type' runs past the end"),
        (TENSOR, 0, "<I", 2**30, f"{TENSOR} has 1073741824 axes"),
        (TENSOR, 4, "<Q", 95, f"{TENSOR} has the shape .*Q8_0 cannot hold"),
        (TENSOR, 12, "<Q", 0, f"{TENSOR} has the shape"),
        (TENSOR, 12, "<Q", 2**50, f"{TENSOR} ends at byte"),
        (TENSOR, 12, "<Q", 161, f"{TENSOR} overlaps"),
        (TENSOR, 20, "<I", 999, f"{TENSOR} .* the type 999"),
        (TENSOR, 24, "<Q", 2**63, f"{TENSOR} ends at byte"),
        (TENSOR, 24, "<Q", 1, f"{TENSOR} does not start at a multiple of 32"),
        (TENSOR, 4 - len(TENSOR), "c", b"0", "blk.0.ffn_up.weight comes twice"),
    ],
)
def test_damage_is_named_before_anything_large_is_allocated(save, after, skipped, layout, number, message):
    overwrite(path := save(), after, skipped, layout, number)
    with suppress(Refusal):
        opened(path)  # for its imports
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match=message):
            opened(path)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kept", "message"),
    [
        (0, "not a GGUF file"),
        (12, "header runs past"),
        (1000, "tokens' runs past"),
        (-100, r"tensor \S+weight ends at"),
    ],
)
def test_a_file_cut_short(save, kept, message):
    (path := save()).write_bytes(path.read_bytes()[:kept])
    with pytest.raises(Refusal, match=message):
        opened(path)


def test_a_git_lfs_pointer(tmp_path):
    (tmp_path / "model.gguf").write_bytes(LFS_POINTER)
    with pytest.raises(Refusal, match="git lfs pull"):
        opened(tmp_path / "model.gguf")


def test_any_damaged_byte_of_a_header_is_refused_or_harmless(save):
    path, rng, refused = save(), random.Random(0), 0
    whole, end = path.read_bytes(), min(entry.offset for entry in read_header(path).entries)
    for _ in range(80):
        content = bytearray(whole)
        content[rng.randrange(rng.choice([700, end]))] = rng.randrange(256)
        path.write_bytes(content)
        try:
            assert opened(path).weights.tensors
        except Refusal:
            refused += 1
    assert refused > 40


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.alignment", 24, "not a power of two"),
        ("tokenizer.ggml.tokens", 7, "Cannot load the config and tokenizer"),
        ("tokenizer.ggml.token_type", [1], "263 tokens and 1 types"),
        ("tokenizer.ggml.merges", ["a zz"], "Cannot load the config and tokenizer"),
        ("tokenizer.chat_template", 7, "chat_template"),
    ],
)
def test_inconsistent_metadata(save, key, value, message):
    with pytest.raises(Refusal, match=message):
        opened(save(changes={key: value}))
