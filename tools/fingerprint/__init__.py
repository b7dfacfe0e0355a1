"""What a GPU would be given, found without one: each kernel's machine code, and each problem's launches.

Kernels are known by their code. Names are only labels, so a tree may be rearranged and then compared.
"""
