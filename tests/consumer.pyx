# cython: language_level=3
"""Uses what the example project does not use of mgrt.api."""

from libc.stdint cimport int64_t, uintptr_t

from mgrt.api cimport (
    FLOAT64,
    OK,
    Array,
    Binding,
    allocate,
    get_node,
    get_stream,
    is_tensor,
    message,
    node_of,
    release,
    repoint,
    retain,
    run_function,
    unwrap,
    wait,
    wrap,
)


def run_moved(bound, int position, uintptr_t address):
    """None, or the message."""
    cdef Binding* binding = retain(bound)
    cdef bint ran
    try:
        with nogil:
            ran = repoint(binding, position, <void*>address) == OK
            ran = ran and run_function(binding)(binding) == 0
        return None if ran else message(binding).decode()
    finally:
        release(binding)


def rewrapped(tensor):
    cdef Array array
    unwrap(tensor, &array)
    wait(node_of(tensor))
    return wrap(node_of(tensor), &array, tensor)


def vector(device, int64_t length):
    tensor = allocate(get_node(device), FLOAT64, 1, &length)
    assert is_tensor(tensor) and not is_tensor(device)
    return tensor


def stream_of(device):
    cdef void* stream
    get_stream(get_node(device), &stream)
    return <uintptr_t>stream
