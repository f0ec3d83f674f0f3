"""The comp-node interface on the CUDA driver. Nothing imports it until a GPU is asked for.

`driver` holds a device's context and the one status checker, `stream` a queue and its unreported
errors, `staging` the path of host arrays, `launcher` the CUDA graph, and `node` ties them together.

Every entry point sets the device's primary context and restores the caller's. Waits release the
GIL. A fatal error marks the device as lost, and every later call raises it again. Destructors never
raise, and leave the driver alone on a lost device, in a forked child and at exit.
"""
