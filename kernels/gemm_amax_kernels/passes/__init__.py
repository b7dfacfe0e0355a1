"""The kernels that run before or after a GEMM. Three of them turn an operand into what the MMAs take:

    rows      a CTA for each row, so it can quantize and fold; for the wide and the dense main loop
    tokens    a thread for each 8 values, which spreads even one row over many SMs; for the narrow main loop
    decode    a thread for each 8 × 8 values, so it can transpose; for the dense main loop

Each spares the GEMM a launch by preparing amax. The first two can also list a grouped GEMM's tiles.
`padding` and `realign` copy only scales, for tcgen05, and `clear` serves a GEMM that has no pass.
"""
