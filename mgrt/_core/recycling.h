// A free list for Tensor, which is final and has no GC header. Cython's own `freelist` is only
// for types without a base class. The GIL guards it.
#pragma once

#include <Python.h>

namespace mgrt {

struct Recycler {
    static constexpr int capacity = 64;
    static inline void* spare[capacity];
    static inline int count = 0;

    static PyObject* allocate(PyTypeObject* type, Py_ssize_t items) {
        if (count == 0) return PyType_GenericAlloc(type, items);
        return PyObject_Init(static_cast<PyObject*>(spare[--count]), type);
    }

    static PyObject* refuse(PyTypeObject*, PyObject*, PyObject*) {
        return PyErr_Format(PyExc_TypeError, "make a Tensor with mgrt.asarray");
    }

    static void release(void* memory) {
        if (count == capacity) return PyObject_Free(memory);
        spare[count++] = memory;
    }
};

// A module may call this for one type only. An instance's C fields are not zeroed, so from now on
// only that module, which calls the constructor directly and sets them all, can make one.
inline void recycle_instances(PyObject* cls) {
    PyTypeObject* type = reinterpret_cast<PyTypeObject*>(cls);
    if (PyType_IS_GC(type)) return;
    type->tp_alloc = Recycler::allocate;
    type->tp_new = Recycler::refuse;
    type->tp_free = Recycler::release;
}

}  // namespace mgrt
