"""What the kernels of every architecture share."""
