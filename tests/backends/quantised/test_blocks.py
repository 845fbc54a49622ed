import pytest
import torch

from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales, joined, split, take_rows
from pipeline.backends.quantised.codes import E2M1, pack_codes, unpack_codes
from tests.support.quantised import LAYOUTS, random_blocks


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_are_a_stream_of_bits_with_the_lowest_first(bits):
    codes = torch.randint(2**bits, (3, 21), dtype=torch.uint8, generator=torch.Generator().manual_seed(bits))
    packed = pack_codes(codes, bits)
    for row, stream in zip(codes.tolist(), packed.tolist(), strict=True):
        assert int.from_bytes(stream, "little") == sum(code << at * bits for at, code in enumerate(row))
    assert torch.equal(unpack_codes(packed, bits, 21), codes)


def test_a_number_is_its_level_times_its_scale_plus_its_offset():
    codes = pack_codes(torch.tensor([[1, 15, 2, 4, 7]], dtype=torch.uint8), 4)
    scales = Scales(torch.tensor([[1, 2, 3]], dtype=torch.int8), torch.tensor([[10.0, 100.0]]), span=2)
    offsets, order = Scales(torch.tensor([[0.0, 1.0, -1.0]])), torch.tensor([4, 0, 1, 2, 3])
    assert QuantisedBlocks(codes, 5, E2M1, 2, scales, offsets).float().tolist() == [[5, -60, 21, 41, 1799]]
    assert QuantisedBlocks(codes, 5, E2M1, 2, scales, offsets, order).float().tolist() == [[-60, 21, 41, 1799, 5]]


@pytest.mark.parametrize("name", LAYOUTS)
def test_cutting_and_rearranging_change_no_number(name):
    blocks, rows = random_blocks(name, 6, 544), torch.tensor([5, 0, 0, 3])
    numbers = blocks.float()
    assert torch.equal(blocks[rows].float(), numbers[rows])
    (whole,) = joined(split(blocks, [1, 3, 2]))
    assert torch.equal(whole.float(), numbers)
    if blocks.input_order is None:
        for sizes in [256, 288], [128, 384, 32], [24, 500, 20]:
            assert torch.equal(torch.cat([part.float() for part in split(blocks, sizes, 1)], 1), numbers)
        heads = torch.arange(512).view(4, 128)[[2, 0, 3, 1]].flatten()
        assert torch.equal(blocks.take_columns(heads).float(), numbers[:, heads])


def test_a_cut_between_blocks_takes_no_more_memory():
    blocks = random_blocks("Q4_K", 4, 1024)
    assert sum(part.nbytes for part in split(blocks, [512, 512], 1)) == blocks.nbytes


def test_rows_are_taken_from_parts_of_different_layouts():
    parts = [random_blocks("Q4_K", 2, 256), random_blocks("Q4_K", 2, 256, 1), random_blocks("Q6_K", 2, 256)]
    parts.append(torch.ones(2, 256))
    rows = torch.tensor([3, 0, 5, 7, 6, 1])
    taken = take_rows(parts, rows)
    assert [len(part) for part in taken] == [2, 1, 2, 1]
    assert torch.equal(torch.cat([part.float() for part in taken]), torch.cat([part.float() for part in parts])[rows])
