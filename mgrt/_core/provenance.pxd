# The code of the innermost frame outside this package, or None, and a byte offset in it.
cdef object users_code(int* instruction)
# The "file:line" for what `users_code` gave. A str stands for itself.
cdef str location_of(object code, int instruction)
# The "file:line" of the user's code that is running, or None.
cdef str users_location()
