cimport cython
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, uint64_t

from cuda_graphkit.cache.guards._kinds cimport Edge, Guard


cdef struct Word:
    const uint64_t* address
    uint64_t expected


@cython.final
cdef class Shortcuts:
    cdef Word* words
    cdef int32_t* numbers  # one allocation for the four tables below
    cdef int32_t* guard_of_word
    cdef int32_t* first_word
    cdef int32_t* first_guard  # of each register, or -1
    cdef int32_t* next_guard   # on the same register, or -1
    cdef Word never


cdef Py_ssize_t count_words(Guard* guard, Edge* edges) noexcept
cdef bint note_words(Guard* guard, Edge* edges, PyObject** registers, PyObject* value, Word* word) noexcept


cdef inline Py_ssize_t next_to_run(Shortcuts self, Py_ssize_t guard) noexcept:
    """Return the first guard from `guard` on whose words have changed, or the number of guards."""
    cdef Word* word = self.words + self.first_word[guard]
    while word.address[0] == word.expected:
        word += 1
    return self.guard_of_word[word - self.words]


cdef inline Word* words_of(Shortcuts self, Py_ssize_t guard) noexcept:
    return self.words + self.first_word[guard]


cdef inline Word* expect(Word* word, const void* address) noexcept:
    """Expect what is at `address` now, and return the next word."""
    word.address = <const uint64_t*>address
    word.expected = word.address[0]
    return word + 1


cdef inline void forget_guard(Shortcuts self, Py_ssize_t guard) noexcept:
    self.words[self.first_word[guard]] = self.never


cdef inline void forget_register(Shortcuts self, Py_ssize_t register) noexcept:
    cdef Py_ssize_t guard = self.first_guard[register]
    while guard >= 0:
        forget_guard(self, guard)
        guard = self.next_guard[guard]
