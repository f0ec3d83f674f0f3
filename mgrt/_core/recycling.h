// A free list for one final extension type that has no GC header. Cython's own `freelist` is only
// for types without a base class. Objects wait here whole, so that neither their constructor nor
// their destructor runs. The GIL guards it.
#pragma once

#include <Python.h>

namespace mgrt {

struct Recycler {
    static constexpr int capacity = 64;
    static inline PyObject* spare[capacity];
    static inline int count = 0;
    static inline destructor destroy;
};

inline bool has_spare() { return Recycler::count > 0; }

// An object that was let go, with its fields as `empty` left them.
inline PyObject* recycled() {
    PyObject* object = Recycler::spare[--Recycler::count];
    Py_SET_REFCNT(object, 1);
    return object;
}

// `empty` drops what a waiting object must not hold, or returns 0 if it is not to wait.
template <int (*empty)(PyObject*)>
void retire(PyObject* object) {
    char* weak = reinterpret_cast<char*>(object) + Py_TYPE(object)->tp_weaklistoffset;
    bool waits = *reinterpret_cast<PyObject**>(weak) == nullptr && empty(object);
    if (!waits || Recycler::count == Recycler::capacity) return Recycler::destroy(object);
    Recycler::spare[Recycler::count++] = object;
}

inline void replace_destructor(PyObject* cls, destructor replacement) {
    PyTypeObject* type = reinterpret_cast<PyTypeObject*>(cls);
    if (PyType_IS_GC(type) || type->tp_weaklistoffset <= 0) return;
    Recycler::destroy = type->tp_dealloc;
    type->tp_dealloc = replacement;
}

}  // namespace mgrt

// A module may use this for one type only.
#define mgrt_recycle_instances(cls, empty) mgrt::replace_destructor(cls, mgrt::retire<empty>)
