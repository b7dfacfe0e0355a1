"""Device code in CuTe DSL. Private to gemm-amax.

`common.formats`, `common.arguments` and every `config` module are plain Python. The other modules
import the DSL and are loaded only to compile a kernel.
"""
