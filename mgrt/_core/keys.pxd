cpdef object typed_key(object item)
