"""What tensor parallelism asks of a recipe.

Each rank multiplies its own shards. A block's scale depends on that block alone, so while shards meet between
blocks, every cast is what one process would make, and the ranks need not agree on anything.
"""

from typing import Any

from api_base import checks
from gemm_amax._api.parallel import Sharding, sharding_of
from gemm_amax.float8._config import Float8LinearConfig, products


def checked_sharding(weight: Any, config: Float8LinearConfig) -> Sharding:
    sharding = sharding_of(weight)
    for product in products(config):
        for kind in (product.a.kind, product.b.kind):
            expected = 'block scales, as in the "mxfp8" recipe, under tensor parallelism'
            checks.require(kind in ("blockwise", "disabled"), "config", expected, f"{kind} scales")
    # The output contracts one dimension of the weight, and the input's gradient the other.
    sharding.check_blocks(weight.shape[sharding.dim], max(product.a.block[1] for product in products(config)))
    return sharding
