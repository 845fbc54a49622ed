import numpy as np
import pytest
import torch

from pipeline.backends.latent_writer import LatentWriter

write = LatentWriter(2)


def arguments(tokens=5, dtype=torch.float32):
    noise = torch.Generator().manual_seed(tokens)
    latent, rotary, cache = (
        torch.randn(*shape, generator=noise).to(dtype) for shape in ((tokens, 51), (tokens, 13), (90, 7, 64))
    )
    return {"latent": latent, "rotary": rotary, "cache": cache, "slots": torch.randperm(630, generator=noise)[:tokens]}


def expected(latent, rotary, cache, slots):
    kept, result = slots >= 0, cache.clone()
    result[slots[kept] // 7, slots[kept] % 7] = torch.cat([latent, rotary.flatten(1)], 1)[kept]
    return result


@pytest.mark.parametrize("tokens", [0, 1, 600])
@pytest.mark.parametrize("slot_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_each_row_is_the_latent_and_then_the_rotary_key(tokens, slot_type, dtype):
    given = arguments(tokens, dtype)
    given["slots"] = given["slots"].to(slot_type)
    given["slots"][1::3] = -1
    want = expected(**given)
    write(**given)
    assert torch.equal(given["cache"], want)


@pytest.mark.parametrize("convert", [lambda tensor: tensor, torch.Tensor.numpy], ids=["torch", "numpy"])
def test_strides_come_from_the_arrays(convert):
    joined, whole = torch.randn(10, 80).half(), torch.zeros(90, 2, 9, 70).half()
    given = {"latent": joined[::2, 3:54], "rotary": joined[1::2, None, 60:73], "cache": whole[:, 1, :7, 2:66]}
    given["slots"] = torch.tensor([629, 0, 8, 0, -7, 0, 100, 0, 6])[::2]
    want = expected(**given)
    write(**{name: convert(tensor) for name, tensor in given.items()})
    assert torch.equal(given["cache"], want)
    assert whole.count_nonzero() == want.count_nonzero()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"slots": torch.tensor([0, 1, 2, 3, 630])}, IndexError, "slots holds 630, and the cache has 630"),
        ({"slots": torch.tensor([0, 1, 2, 3, 2**32])}, IndexError, "slots holds 4294967296"),
        ({"slots": torch.zeros(5)}, TypeError, "slots must be int32 or int64, and is float32"),
        ({"slots": np.zeros(5, np.int16)}, TypeError, "and is int16"),
        ({"slots": [0, 1, 2, 3, 4]}, TypeError, "slots must be a torch tensor or a NumPy array"),
        ({"slots": torch.arange(4)}, ValueError, r"latent must be .* a row for each slot, not \[5, 51\]"),
        ({"latent": torch.zeros(5, 51).bfloat16()}, TypeError, "latent is bfloat16, and cache is float32"),
        ({"rotary": torch.zeros(5, 2, 13)}, ValueError, r"rotary must be \[tokens, d\] or \[tokens, 1, d\]"),
        ({"rotary": torch.zeros(5, 14)}, ValueError, "as wide as latent and rotary together"),
        ({"rotary": torch.zeros(13, 5).T}, ValueError, "rotary must be contiguous in its last dimension"),
        ({"cache": np.zeros((90, 7, 64))}, TypeError, "cache must be bfloat16, float16 or float32, and is float64"),
        ({"cache": torch.zeros(630, 64)}, ValueError, r"cache must be \[blocks, block size, width\]"),
        ({"cache": torch.zeros(64).expand(90, 7, 64)}, ValueError, "overlapping rows"),
        ({"cache": np.broadcast_to(np.zeros((90, 7, 64), np.float32), (90, 7, 64))}, ValueError, "writeable"),
    ],
)
def test_a_mismatch_is_named_and_nothing_is_written(change, error, message):
    given = arguments()
    with pytest.raises(error, match=message):
        write(**given | change)
    assert torch.equal(given["cache"], arguments()["cache"])
