"""From a format's stored bytes to an MMA's operand, and from values to scales.

`interface` says what the kernels ask of a format, and `table` lists the formats: `block_scaled` and
`deepspeed`. The other files hold arithmetic that formats, main loops, passes and epilogues share.
"""
