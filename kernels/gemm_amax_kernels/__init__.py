"""Device code in CuTe DSL. Private to gemm-amax.

`config` is plain Python. The other modules import the DSL, and are loaded only to compile a kernel.
"""
