"""The hardware's instructions: PTX, TMA, barriers and pipelines, and the three MMAs."""
