"""The words of memory that each guard's last success rested on: a type, a dict's version, a slot.

While those words are as they were, the guard would succeed and load the same registers, so it is skipped.
Comparing them is one loop without calls, in which the processor waits for many cache misses at once.

The words are read in the guards' order, so each address is shown to be alive by the words before it.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdint cimport int32_t, uint64_t

cdef uint64_t zero = 0


@cython.final
cdef class Shortcuts:
    """`guards` lists the register of each guard and its number of words, which is at least 1."""

    def __cinit__(self, list guards, Py_ssize_t register_count):
        cdef Py_ssize_t count = len(guards), total = 1 + sum([size for _, size in guards])
        cdef Py_ssize_t guard, word = 0, register, size
        self.words = <Word*>PyMem_Malloc(total * sizeof(Word))
        self.numbers = <int32_t*>PyMem_Malloc((total + 2 * count + 1 + register_count) * sizeof(int32_t))
        if self.words == NULL or self.numbers == NULL:
            raise MemoryError
        self.guard_of_word, self.first_word = self.numbers, self.numbers + total
        self.next_guard = self.first_word + count + 1
        self.first_guard = self.next_guard + count
        self.never = Word(&zero, 1)

        for register in range(register_count):
            self.first_guard[register] = -1
        for guard, (register, size) in enumerate(guards):
            self.first_word[guard] = word
            self.next_guard[guard], self.first_guard[register] = self.first_guard[register], guard
            for _ in range(size):
                self.words[word], self.guard_of_word[word] = self.never, guard
                word += 1
        self.first_word[count], self.words[word], self.guard_of_word[word] = word, self.never, count

    def __dealloc__(self):
        PyMem_Free(self.words)
        PyMem_Free(self.numbers)
