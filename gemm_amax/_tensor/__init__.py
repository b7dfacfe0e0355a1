"""`BlockScaledTensor`, with its indexing, joining and saving. It computes by the ops of `_api`."""
