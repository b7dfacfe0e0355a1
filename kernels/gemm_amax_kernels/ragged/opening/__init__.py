"""All that a product needs first, in one launch: one warp lists the tiles, and the rest rewrite A."""
