"""Which work tiles a CTA computes, and how the CTAs that share a tile's K add their sums.

static      persistent clusters take whole tiles in turn
split_k     a cluster has one tile, and each of its CTAs a part of K
stream_k    persistent, and the tiles of the last wave are cut along K among all clusters
grouped     the tiles come from a table of groups of rows, each with an expert of its own
"""
