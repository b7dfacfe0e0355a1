"""Which work tiles a CTA computes, and how the CTAs that share a tile's K add their sums."""
