"""Tools that check the kernels. They are no part of the wheel."""
