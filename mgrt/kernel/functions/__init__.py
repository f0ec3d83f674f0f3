"""Mathematical functions in the scalar language, so that every device computes them alike.

They take float32 or float64, are within 4 ulp everywhere, and have NumPy's special values. They run
in vectors inside other kernels, so they have no branches, no table but one that fits in a register,
and each operation counts. Work that few arguments need is put out of line by `scalar.rarely`.
"""
