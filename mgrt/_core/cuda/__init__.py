"""The comp-node interface on the CUDA driver. Nothing imports it until a GPU is asked for.

`driver` holds a device's context and the one status checker, `stream` the queues and events, `heap`
and `pinned` the memory, `staging` the path of host arrays, `launcher` the CUDA graph, and `node`
ties them together. `blas` and `library` bring in cuBLASLt, and `custom` a user's own kernels.

Every entry point sets the device's primary context and restores the caller's. Waits release the
GIL. A fatal error marks the device as lost, and every later call raises it again. Destructors never
raise. They leave the driver alone on a lost device, in a forked child and at exit; in a host
callback they leave their work to the device's next call.
"""
