"""Groups of tokens of any size, each with an expert of its own, and an epilogue that finishes the layer.

`table` lists the tiles. `narrow` has the streaming kernel's main loop or `narrow_fast`, and `wide` the wide
kernel's. They end in `epilogue`, or for the common `cases` in `shares` and `pairs`. `in_place` is `narrow`
with no pass before it, and `native/` has tcgen05's loop. All are persistent, and never split K. A plain
product with an activation is one group.

B is one matrix of E·N rows, since that is how its scales are blocked. So tiles start at multiples of 128 of
those rows, and where an expert does not, its first and last tile have columns that are dropped. So are the
tokens past the end of a group. Neither reaches another sum.
"""
