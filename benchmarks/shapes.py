"""The models that every suite takes its shapes from."""

from dataclasses import dataclass

Shape = tuple[int, int]
"""A weight's N and K."""


@dataclass(frozen=True)
class Model:
    """The sizes in a model's config. The properties give one rank's part under tensor parallelism."""

    name: str
    family: str
    """transformers' `model_type`."""
    hidden: int
    inner: int
    """Of the MLP, or of one expert."""
    heads: int
    kv_heads: int
    head_dim: int
    experts: int = 0
    top: int = 0
    ranks: int = 1

    @property
    def attention(self) -> tuple[Shape, Shape]:
        """Q, K and V as one product, and the output."""
        q, kv = (max(heads // self.ranks, 1) * self.head_dim for heads in (self.heads, self.kv_heads))
        return (q + 2 * kv, self.hidden), (self.hidden, q)

    @property
    def mlp(self) -> tuple[Shape, Shape]:
        """Gate and up as one product, and down. A mixture has these for each expert."""
        inner = self.inner // self.ranks
        return (2 * inner, self.hidden), (self.hidden, inner)

    @property
    def projections(self) -> tuple[Shape, ...]:
        return (*self.attention, *self.mlp)


# Sizes and types are mixed, so that a suite that meets its time limit has seen some of each.
MODELS = (
    Model("Llama-3-8B", "llama", 4096, 14336, 32, 8, 128),
    Model("gpt-oss-20b", "gpt_oss", 2880, 2880, 64, 8, 64, experts=32, top=4),
    Model("Qwen3-0.6B", "qwen3", 1024, 3072, 16, 8, 128),
    Model("Qwen3-30B-A3B", "qwen3_moe", 2048, 768, 32, 4, 128, experts=128, top=8),
    Model("Llama-3-70B/8", "llama", 8192, 28672, 64, 8, 128, ranks=8),
    # Its attention has other projections than `attention` gives. Only its experts are used.
    Model("DeepSeek-V3/8", "deepseek_v3", 7168, 2048, 128, 128, 128, experts=256, top=8, ranks=8),
    Model("Gemma-2-2B", "gemma2", 2304, 9216, 8, 4, 256),
    Model("Mixtral-8x7B/2", "mixtral", 4096, 14336, 32, 8, 128, experts=8, top=2, ranks=2),
    Model("Qwen2.5-7B", "qwen2", 3584, 18944, 28, 4, 128),
    Model("Qwen1.5-MoE-A2.7B", "qwen2_moe", 2048, 1408, 16, 16, 128, experts=60, top=4),
    Model("Qwen3-14B/4", "qwen3", 5120, 17408, 40, 8, 128, ranks=4),
    Model("Phi-3-mini", "phi3", 3072, 8192, 32, 32, 96),
)
DENSE = tuple(model for model in MODELS if not model.experts)
MIXTURES = tuple(model for model in MODELS if model.experts)


def named(*names: str) -> tuple[Model, ...]:
    by_name = {model.name: model for model in MODELS}
    return tuple(by_name[name] for name in names)
