from mgrt._core.tensor cimport Tensor


# A Tensor itself, or one that shares (where it can) a NumPy or DLPack array.
cpdef Tensor as_tensor(object array)
