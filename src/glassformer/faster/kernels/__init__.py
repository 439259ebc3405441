"""A bf16 step on a CPU does all but its matrix products in kernels, each one trip through memory.

`formulas` says what they compute, `rows` turns a formula into LLVM's code, `launch` compiles and
runs that, and `layers` puts the kernels into modules.
"""
