"""Groups of tokens of any size, each with an expert of its own. K is never split.

`table` lists the tiles, or each CTA makes its `own_table`. The narrow and the wide kernel claim them
(`dynamic`), and the dense and the tcgen05 kernel take them in turn (`static`).

B is one matrix of E·N rows, since that is how its scales are blocked. So tiles start at multiples of 128 of
those rows, and where an expert does not, its first and last tile have columns that are dropped. So are the
tokens past the end of a group. Neither reaches another sum.
"""
