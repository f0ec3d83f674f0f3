# What an eager call did, kept under its exact arguments so that the next such call only repeats it.

cimport cython
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport PyObject
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from mgrt._core.node cimport CompNode, External
from mgrt._core.program cimport Context, Plan
from mgrt._core.tensor cimport Tensor
from mgrt._core.variants cimport Variants


cdef enum:
    MAX_WORDS = 256  # a power of two
    MAX_SIGNED = 64  # operands
    BUCKET_BITS = 11
    SEEN_BITS = 16

# The low byte of a word that starts an argument. All are odd, which no object's address is.
cdef enum Tag:
    TENSOR = 1
    REAL = 3
    INTEGER = 5
    FLAG = 7
    VALUE = 9
    TUPLE = 11
    LIST = 13
    SLICE = 15
    KEYWORD = 17
    NODE = 19


cdef struct Signature:
    # Everything about a call but its elements, its addresses and the values of its numbers.
    int64_t words[MAX_WORDS]
    int64_t length  # it may exceed MAX_WORDS, and then no recipe has it
    uint64_t hash
    PyObject* operands[MAX_SIGNED]  # Tensors and Python numbers
    int64_t values[MAX_SIGNED]      # their addresses, or bits
    int64_t count


cdef struct Layout:
    # Of a result. A view is `offset` bytes into the operand `base`.
    int code
    int rank
    int axes  # where its extents, and then a view's steps, are in `Recipe.axes`
    int base
    int64_t offset
    bint writable


@cython.final
cdef class Recipe:
    cdef vector[int64_t] words
    cdef Recipe next        # in its bucket
    cdef object kept        # the objects whose addresses are among the words
    cdef CompNode node
    cdef Variants variants  # None if it runs no program
    cdef Plan plan          # None if it depends on more than the signature
    cdef bint brief         # whether the plan runs on the host, and keeps the GIL
    cdef Context context    # its own from its second use, if the plan is brief and has no arena
    cdef vector[External] externals
    cdef vector[int] written
    cdef vector[Layout] results
    cdef vector[int64_t] axes
    cdef object structure   # of the results, as in `trees`; or an int, the operand that it returns
    cdef object value       # what it returns if that is no array

    # Does the call again.
    cdef object follow(self, Signature* signature)
    # Runs `variants` on `operands`, and notes how. `sizes` has a bit for each int whose value is
    # in the signature. `shape`, unless None, is given to the one result.
    cdef object learn_program(self, Variants variants, tuple operands, uint64_t sizes, tuple shape)
    # Notes a result that is made of views or holds no array. False if it is neither.
    cdef bint learn_views(self, Signature* signature, object result) except -1


cdef class RecipeBook:
    cdef PyObject* buckets[1 << BUCKET_BITS]  # borrowed from `recipes`
    cdef list recipes
    cdef bint overflowed
    cdef uint64_t seen[1 << (SEEN_BITS - 6)]  # a bit for each recent call that was turned away
    cdef int turned_away

    cdef int add(self, Recipe recipe, const Signature* signature, object kept) except -1


cdef Recipe new_recipe(CompNode node)
# The results of the program for these operands, as Tensors on `node`.
cdef tuple run_program(Variants variants, CompNode node, tuple operands)


cdef inline void begin(Signature* signature, void* function, int fingerprint) noexcept:
    signature.length = signature.count = signature.hash = 0
    add_word(signature, <int64_t>function)
    add_word(signature, fingerprint)


cdef inline void add_word(Signature* signature, int64_t word) noexcept:
    signature.words[signature.length & (<int>MAX_WORDS - 1)] = word
    signature.length += 1
    signature.hash = (signature.hash << 7 | signature.hash >> 57) + word


cdef inline void add_operand(Signature* signature, PyObject* operand, int64_t value) noexcept:
    signature.operands[signature.count] = operand
    signature.values[signature.count] = value
    signature.count += 1


cdef inline void add_layout(Signature* signature, Tensor tensor) noexcept:
    cdef int axis, flags = tensor.contiguous << 1 | tensor.writable
    add_word(signature, <int>TENSOR | tensor.code << 8 | flags << 16 | tensor.rank << 24)
    for axis in range(tensor.rank if tensor.contiguous else 2 * tensor.rank):
        add_word(signature, tensor.extents[axis])


cdef extern from *:
    int redundant_sign_bits "__builtin_clrsbll" (long long) nogil


cdef inline bint add_number(Signature* signature, object number) except -1:
    """Adds an operand, unless it is not a Python number that a kernel can take."""
    cdef int64_t value
    cdef double real
    cdef int overflow = 0
    if type(number) is float:
        real = number
        memcpy(&value, &real, sizeof(value))
        add_word(signature, REAL)
    elif type(number) is int:
        value = PyLong_AsLongLongAndOverflow(number, &overflow)
        # Its sign and length decide which dtypes can hold it.
        add_word(signature, <int>INTEGER | (value < 0) << 8 | redundant_sign_bits(value) << 16)
    elif type(number) is bool:
        value = number is True
        add_word(signature, FLAG)
    else:
        return False
    add_operand(signature, <PyObject*>number, value)
    return not overflow


cdef inline size_t hash_bits(const Signature* signature, int bits) noexcept:
    return signature.hash * 0x9E3779B97F4A7C15ULL >> (64 - bits)


cdef inline Recipe look_up(RecipeBook book, const Signature* signature):
    cdef PyObject* found = book.buckets[hash_bits(signature, BUCKET_BITS)]
    cdef int64_t index, differences
    while found != NULL and found != <PyObject*>None:
        if <int64_t>(<Recipe>found).words.size() == signature.length:
            index = differences = 0
            while index < signature.length and not differences:
                differences = (<Recipe>found).words[index] ^ signature.words[index]
                index += 1
            if not differences:
                return <Recipe>found
        found = <PyObject*>(<Recipe>found).next
    return None
