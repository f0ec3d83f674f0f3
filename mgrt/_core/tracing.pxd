cdef Py_ssize_t tracing_threads

# The graph that this thread is tracing, or None.
cpdef object current_graph()
# Makes this thread trace `graph`, which the caller keeps alive. Returns the previous one.
cdef object swap_current_graph(object graph)


cdef inline bint is_tracing() noexcept:
    return tracing_threads != 0 and current_graph() is not None
