# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""Episodes of cart-pole on several threads, with one call of a policy at each step."""

cimport cython
from cpython.pythread cimport (
    WAIT_LOCK,
    PyThread_acquire_lock,
    PyThread_allocate_lock,
    PyThread_free_lock,
    PyThread_release_lock,
    PyThread_type_lock,
)
from cython.parallel cimport prange, threadid
from libc.math cimport cos, fabs, sin
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy

cimport mgrt.api as mg

import numpy as np

LONGEST_EPISODE = 500


cdef bint advance(float* state, bint right) noexcept nogil:
    """Pushes the cart for 20 ms. Returns whether the pole is still up."""
    cdef double sine = sin(state[2]), cosine = cos(state[2])
    cdef double push = ((10 if right else -10) + 0.05 * state[3] * state[3] * sine) / 1.1
    cdef double turn = (9.8 * sine - cosine * push) / (0.5 * (4 / 3.0 - cosine * cosine / 11))
    state[0] += 0.02 * state[1]
    state[1] += 0.02 * (push - turn * cosine / 22)
    state[2] += 0.02 * state[3]
    state[3] += 0.02 * turn
    return fabs(state[0]) < 2.4 and fabs(state[2]) < 0.21


@cython.final
cdef class Mailbox:
    """The learner's latest weights. Threads copy them whole, and only between episodes."""

    cdef float[::1] weights
    cdef int64_t version
    cdef PyThread_type_lock lock

    def __cinit__(self, weights):
        self.weights, self.version = np.array(weights, np.float32), 1
        self.lock = PyThread_allocate_lock()
        if self.lock == NULL:
            raise MemoryError

    def __dealloc__(self):
        if self.lock != NULL:
            PyThread_free_lock(self.lock)

    def publish(self, const float[::1] weights not None):
        """Replaces the weights. Any thread may do so at any time."""
        if weights.shape[0] != self.weights.shape[0]:
            raise ValueError(f"expected {self.weights.shape[0]} weights, got {weights.shape[0]}")
        with nogil:
            PyThread_acquire_lock(self.lock, WAIT_LOCK)
            self.weights[:] = weights
            self.version += 1
            PyThread_release_lock(self.lock)

    cdef void collect(self, float* weights, int64_t* version) noexcept nogil:
        PyThread_acquire_lock(self.lock, WAIT_LOCK)
        if version[0] != self.version:
            memcpy(weights, &self.weights[0], self.weights.shape[0] * sizeof(float))
            version[0] = self.version
        PyThread_release_lock(self.lock)


cdef struct Actor:
    # What one thread has to itself.
    mg.Binding* policy
    float* weights
    int64_t version
    float state[4]
    float preference
    bint failed
    char padding[128]  # keeps neighbours off each other's cache lines


cdef int play(Actor* actor, const float* start, int longest) noexcept nogil:
    """The number of steps for which the pole stays up."""
    cdef int steps
    memcpy(actor.state, start, sizeof(actor.state))
    for steps in range(longest):
        if mg.run(actor.policy) != mg.OK:
            actor.failed = True
        if actor.failed or not advance(actor.state, actor.preference > 0):
            return steps
    return longest


@cython.final
cdef class Simulator:
    """`policy(weights, state)` gives one number, which is positive for a push to the right."""

    cdef Mailbox mailbox
    cdef float[:, ::1] weights
    cdef Actor* actors
    cdef int threads

    def __cinit__(self, policy, Mailbox mailbox not None, int threads=1):
        if threads < 1:
            raise ValueError(f"expected at least one thread, got {threads}")
        cdef int64_t weight_count = mailbox.weights.shape[0], four = 4, one = 1
        self.mailbox, self.weights = mailbox, np.zeros((threads, weight_count), np.float32)
        self.actors = <Actor*>calloc(threads, sizeof(Actor))
        if self.actors == NULL:
            raise MemoryError
        self.threads = threads
        cdef mg.Array[2] inputs
        cdef mg.Array output
        cdef Actor* actor
        for thread in range(threads):
            actor = &self.actors[thread]
            actor.weights = &self.weights[thread, 0]
            inputs[0] = mg.Array(actor.weights, mg.FLOAT32, 1, &weight_count, NULL)
            inputs[1] = mg.Array(&actor.state[0], mg.FLOAT32, 1, &four, NULL)
            output = mg.Array(&actor.preference, mg.FLOAT32, 1, &one, NULL)
            actor.policy = mg.bind(policy, mg.get_node("cpu"), inputs, 2, &output, 1, False)

    def __dealloc__(self):
        for thread in range(self.threads):
            mg.release(self.actors[thread].policy)
        free(self.actors)

    def run(self, const float[:, ::1] starts not None):
        """The length of an episode from each starting state. One call at a time."""
        _check_starts(starts)
        lengths = np.zeros(starts.shape[0], np.intc)
        cdef int[::1] results = lengths
        cdef int longest = LONGEST_EPISODE
        cdef Py_ssize_t episode
        cdef Actor* actor
        for episode in prange(
            starts.shape[0], nogil=True, num_threads=self.threads, schedule="dynamic"
        ):
            actor = &self.actors[threadid()]
            self.mailbox.collect(actor.weights, &actor.version)
            results[episode] = play(actor, &starts[episode, 0], longest)
        for thread in range(self.threads):
            if self.actors[thread].failed:
                self.actors[thread].failed = False
                mg.raise_failure(self.actors[thread].policy)
        return lengths


def run_through_python(policy, const float[:, ::1] starts not None):
    """The same episodes on one thread, with a Python function `policy(state)`."""
    _check_starts(starts)
    lengths, state = np.zeros(starts.shape[0], np.intc), np.zeros(4, np.float32)
    cdef float[::1] view = state
    cdef int steps, longest = LONGEST_EPISODE
    for episode in range(starts.shape[0]):
        view[:], steps = starts[episode], 0
        while steps < longest and advance(&view[0], policy(state) > 0):
            steps += 1
        lengths[episode] = steps
    return lengths


cdef int _check_starts(const float[:, ::1] starts) except -1:
    if starts.shape[1] != 4:
        raise ValueError(f"a state has 4 numbers, not {starts.shape[1]}")
