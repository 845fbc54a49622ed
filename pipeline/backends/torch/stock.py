"""Attention through `scaled_dot_product_attention`, which every device and number type has."""

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from pipeline.backends.device.arrays import Arrays
from pipeline.backends.device.blocks import Plan, plan_blocks
from pipeline.backends.device.queries import Queries
from pipeline.backends.specs import Attention

# Not cuDNN's, which builds a plan for each new shape, and every step has one.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class StockAttention:
    name = "stock"

    def __init__(self, xp: Arrays) -> None:
        self._xp = xp

    def plan(self, queries: Queries, attention: Attention, share: bool) -> Plan:
        return plan_blocks(self._xp, queries, attention, share)

    def attend(self, pool: Tensor, queries: Tensor, plan: Plan) -> Tensor:
        kv_heads, results = pool.shape[1] // 2, []
        group = queries.shape[1] // kv_heads
        for call in plan.calls:
            keys, values = pool[call.keys].to(queries.dtype).transpose(1, 2).chunk(2, 1)
            # The kernel that takes a mask has no grouped heads, so a KV head's query heads become more queries.
            folded = queries[call.queries].transpose(1, 2).unflatten(1, (kv_heads, group)).flatten(2, 3)
            with sdpa_kernel(KERNELS):
                result = scaled_dot_product_attention(folded, keys, values, call.mask.repeat(1, 1, group, 1))
            results.append(result.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1))
        return self._xp.concatenate(results, 0)[plan.places]  # type: ignore[no-any-return]
