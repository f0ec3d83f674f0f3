"""Which graph each thread is tracing."""

from cpython.object cimport PyObject

from contextlib import contextmanager

cdef extern from *:
    """
    static thread_local PyObject* traced_graph = nullptr;
    """
    PyObject* traced_graph  # borrowed from whoever swapped it in


cpdef object current_graph():
    """The graph that this thread is tracing, or None."""
    if tracing_threads == 0 or traced_graph == NULL:
        return None
    return <object>traced_graph


cdef object swap_current_graph(object graph):
    global traced_graph, tracing_threads
    previous = current_graph()
    tracing_threads += <int>(graph is not None) - <int>(previous is not None)
    traced_graph = <PyObject*>NULL if graph is None else <PyObject*>graph
    return previous


@contextmanager
def untraced():
    """A scope in which operations on Tensors run at once, even in the middle of a trace."""
    graph = swap_current_graph(None)
    try:
        yield
    finally:
        swap_current_graph(graph)
