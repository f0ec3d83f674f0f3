"""The native core: all that runs per call, per new shape or per inserted node.

A call goes `executable` -> `call` (read the arguments) -> `variants` (find or compile a
`program`, and plan it for these sizes) -> the node's launcher. Eager operators enter through
`container`. The only way up to the Python layers is `hooks`.

Threads: the GIL guards the allocators, caches and context pools, and no update of them runs Python
code half-way. Only kernels and waits run without it.
"""
