"""A small transformer learns Python's reference manual byte by byte, in bfloat16 and in each float8 recipe.

Runs on the GPU if there is one, and on the CPU otherwise. The default is a few steps. For the whole curves:

    python examples/train_float8.py --steps 400 --plot losses.png
"""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from gemm_amax.float8 import Float8LinearConfig, Float8LinearRecipeName, convert_to_float8_training

BASELINE = "bfloat16"
VOCABULARY, WIDTH, HEADS, LAYERS = 256, 64, 4, 2
BATCH, CONTEXT = 16, 32
LEARNING_RATE = 3e-3
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

WINDOW = 20  # steps that a loss is averaged over
TOLERANCE = 0.02  # of the bfloat16 loss, in every window


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.mix = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.places))


def train(recipe: str, steps: int) -> torch.Tensor:
    """The loss at each step. Every recipe starts from the same weights and sees the same batches."""
    torch.manual_seed(0)
    text = torch.tensor(list("".join(topics.values()).encode()), device=DEVICE).unfold(0, CONTEXT + 1, 1)
    model = Transformer().to(DEVICE)
    if recipe != BASELINE:
        config = Float8LinearConfig.from_recipe_name(recipe)
        convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "head")
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    losses = []
    for starts in torch.randint(len(text), (steps, BATCH)):
        batch = text[starts]
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def plot(curves: dict[str, torch.Tensor], first_step: int, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for name, curve in curves.items():
        steps = range(first_step, first_step + len(curve))
        losses.plot(steps, curve, label=name, linewidth=1.2)
        gaps.plot(steps, 100 * (curve / curves[BASELINE] - 1), linewidth=1.2)
    losses.set(xlabel="Step", ylabel=f"Loss, nats per byte (mean of {first_step} steps)")
    gaps.set(xlabel="Step", ylabel=f"Difference from {BASELINE}, %")
    losses.legend(frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--plot", metavar="FILE", help="draw the loss curves (needs matplotlib)")
    arguments = parser.parse_args()
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    torch.set_num_threads(1)  # At these sizes, more threads only wait for each other.

    print(f"{arguments.steps} steps of {BATCH * CONTEXT} tokens on {DEVICE}")
    window = min(WINDOW, max(1, arguments.steps // 2))
    curves, all_follow = {}, True
    for name in (BASELINE, *(recipe.value for recipe in Float8LinearRecipeName)):
        losses = train(name, arguments.steps)
        curves[name] = curve = losses.unfold(0, window, 1).mean(1)
        gap = (curve / curves[BASELINE] - 1).abs().max()
        follows = bool(gap <= TOLERANCE and curve[-1] <= losses[0])
        all_follow &= follows
        summary = f"loss {losses[0]:.3f} -> {curve[-1]:.3f}, at most {gap:.2%} from {BASELINE}"
        print(f"{name}: {summary}: {'ok' if follows else 'WRONG'}", flush=True)
    if arguments.plot:
        plot(curves, window, arguments.plot)
    if not all_follow:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
