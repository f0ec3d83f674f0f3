// A free list for one final extension type that has no GC header. Cython's own `freelist` is only
// for types without a base class. The GIL guards it.
#pragma once

#include <Python.h>

#include <cstring>

namespace mgrt {

struct Recycler {
    static constexpr int capacity = 64;
    static inline void* spare[capacity];
    static inline int count = 0;

    static PyObject* allocate(PyTypeObject* type, Py_ssize_t items) {
        if (count == 0) return PyType_GenericAlloc(type, items);
        void* memory = std::memset(spare[--count], 0, type->tp_basicsize);
        return PyObject_Init(static_cast<PyObject*>(memory), type);
    }

    static void release(void* memory) {
        if (count == capacity) return PyObject_Free(memory);
        spare[count++] = memory;
    }
};

// A module may call this for one type only.
inline void recycle_instances(PyObject* cls) {
    PyTypeObject* type = reinterpret_cast<PyTypeObject*>(cls);
    if (PyType_IS_GC(type)) return;
    type->tp_alloc = Recycler::allocate;
    type->tp_free = Recycler::release;
}

}  // namespace mgrt
