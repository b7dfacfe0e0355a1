"""From a router's choices to rows in the order of their experts, and back. These run on every GPU.

Each token makes k choices. `sort` gives every choice its position among the rows, `scatter` copies the tokens
there, and `combine` sums each token's results. A choice of an expert that is not here has the position -1.
For few choices, `deal` does the work of the first two. In training, `activate` runs between the products.
"""
