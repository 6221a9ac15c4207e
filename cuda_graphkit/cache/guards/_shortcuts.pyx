"""Skips a guard if the memory that its last success depended on is unchanged.

That memory is a few words, such as a type pointer, a dict's version or a slot. While they are unchanged, the
guard would succeed and load the same registers. Comparing them is one loop without calls, in which the
processor overlaps many cache misses.

The words are read in the guards' order, so the earlier words show that each address is still valid.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.object cimport PyObject
from libc.stdint cimport int32_t, uint64_t

from cuda_graphkit.cache.guards._kinds cimport Edge, Guard, GuardKind


cdef extern from "cache/guards/objects.h":
    void* GK_VERSION_AT(PyObject*)
    void* GK_TYPE_AT(PyObject*)
    void* GK_SIZE_AT(PyObject*)
    void* GK_ITEMS_AT(PyObject*)
    int gk_field_offset(PyObject*)
    PyObject** _PyObject_GetDictPtr(PyObject*)
    PyObject** PySequence_Fast_ITEMS(PyObject*)

cdef enum:
    MOST_SHORTCUT_ITEMS = 256

cdef uint64_t zero = 0


@cython.final
cdef class Shortcuts:
    """The words of all guards. `guards` lists each one's register and number of words, at least 1."""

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


cdef Py_ssize_t count_words(Guard* guard, Edge* edges) noexcept:
    """Return the number of words that `note_words` writes, or 0 for a guard that always has to run."""
    cdef Py_ssize_t index, of_class = guard.cls != NULL
    if guard.kind == GuardKind.SEQUENCE_ITEMS:
        return of_class + 2 + guard.edge_count if guard.edge_count <= MOST_SHORTCUT_ITEMS else 0
    if guard.kind == GuardKind.FIELDS:
        for index in range(guard.first_edge, guard.first_edge + guard.edge_count):
            edges[index].offset = gk_field_offset(edges[index].key)
            if edges[index].offset == 0:
                return 0
        return of_class + guard.edge_count
    if guard.kind == GuardKind.ATTRIBUTES or guard.kind == GuardKind.ALIAS_MATCH:
        return of_class + 2
    if guard.kind == GuardKind.DICT_ITEMS or guard.kind == GuardKind.GLOBALS:
        return of_class + 1
    return of_class if guard.kind == GuardKind.TYPE_MATCH else 0


cdef bint note_words(Guard* guard, Edge* edges, PyObject** registers, PyObject* value, Word* word) noexcept:
    """Record the words of a guard that has just succeeded. Return False if it cannot be skipped."""
    cdef PyObject** table
    if guard.cls != NULL:
        word = expect(word, GK_TYPE_AT(value))
    if guard.kind == GuardKind.DICT_ITEMS or guard.kind == GuardKind.GLOBALS:
        expect(word, GK_VERSION_AT(value))
        return guard.version != 0 or (guard.kind == GuardKind.DICT_ITEMS and guard.edge_count == 0)
    if guard.kind == GuardKind.ATTRIBUTES:
        table = _PyObject_GetDictPtr(value)
        if table == NULL:
            return False
        expect(expect(word, table), <void*>table if table[0] == NULL else GK_VERSION_AT(table[0]))
        return table[0] == NULL or guard.version != 0
    if guard.kind == GuardKind.ALIAS_MATCH:
        expect(expect(word, registers + guard.register), registers + guard.target)
    elif guard.kind == GuardKind.SEQUENCE_ITEMS:
        return note_pointers(guard, edges, value, expect(expect(word, GK_SIZE_AT(value)), GK_ITEMS_AT(value)))
    return guard.kind != GuardKind.FIELDS or note_pointers(guard, edges, value, word)


cdef bint note_pointers(Guard* guard, Edge* edges, PyObject* holder, Word* word) noexcept:
    cdef Edge* edge = edges + guard.first_edge
    cdef PyObject** slot
    cdef Py_ssize_t index
    for index in range(guard.edge_count):
        if guard.kind == GuardKind.SEQUENCE_ITEMS:
            slot = PySequence_Fast_ITEMS(holder) + index
        else:
            slot = <PyObject**>(<char*>holder + edge[index].offset)
        # An equal constant that we do not hold could be freed, and another value take its address.
        if slot[0] != NULL and edge[index].constant != NULL and edge[index].constant != slot[0]:
            return False
        word = expect(word, slot)
    return True
