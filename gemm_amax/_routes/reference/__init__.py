"""Every problem in plain PyTorch. These routes define the results, and serve CPU tensors."""
