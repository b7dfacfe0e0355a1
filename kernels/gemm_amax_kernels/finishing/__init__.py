"""The epilogue as a kernel of its own, for sums that cuBLAS has made. It runs on every GPU."""
