# cython: boundscheck=False, wraparound=False
"""Hashes a call, to choose the guards that are worth checking. No result ever rests on a hash.

Calls that one variant serves have the same `structure`. They tend to have the same `identity` too, which
takes in what the arguments hold, and so tells a call that comes again from one that is merely alike.
"""

from cpython.buffer cimport PyObject_CheckBuffer
from cpython.dict cimport PyDict_Next
from cpython.object cimport Py_TYPE, PyObject, PyObject_Hash
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit.cache.checks._arrays cimport ADDRESS_WORD, MOST_WORDS, ArrayReader
from cuda_graphkit.cache.checks._call cimport Arguments, Call, PyTuple_GET_ITEM, is_ours

from types import FunctionType, MethodType

from cuda_graphkit.cache.checks.rules import rule_of


cdef extern from "Python.h":
    PyObject* PyFunction_GET_CODE(object)
    PyObject* PyFunction_GET_CLOSURE(object)
    PyObject* PyCell_GET(object)

cdef enum:
    DEEPEST = 2
    WIDEST = 16
    ON_THE_HOST = 0xFFFFFFFF

cdef object recent_type = None
cdef ArrayReader recent_reader = None


cdef inline void mix(uint64_t* hash, uint64_t word) noexcept:
    hash[0] = (hash[0] ^ word) * 0x9E3779B97F4A7C15ULL
    hash[0] ^= hash[0] >> 29


cdef inline ArrayReader reader_of(object value):
    global recent_type, recent_reader
    if type(value) is not recent_type:
        reader = rule_of(value).reader
        if reader is None:
            return None
        recent_type, recent_reader = type(value), reader
    return recent_reader


cdef int add(uint64_t* hash, uint64_t* contents, object value, bint is_fed, int depth) except -1:
    """Numbers and arrays go to `hash`, and what an object is or holds to `contents`."""
    cdef uint64_t words[MOST_WORDS]
    cdef Py_ssize_t index, count, position = 0
    cdef PyObject* key
    cdef PyObject* item
    cls = type(value)
    mix(hash, <uintptr_t>Py_TYPE(value))
    if value is None or cls is int or cls is float or cls is str or cls is bool:
        mix(hash, <uint64_t>PyObject_Hash(value))
    elif cls is tuple or cls is list:
        for each in value[:WIDEST] if depth else ():
            add(contents, contents, each, is_fed, depth - 1)
    elif cls is dict:
        while depth and position < WIDEST and PyDict_Next(value, &position, &key, &item):
            add(contents, contents, <object>item, is_fed, depth - 1)
    elif cls is MethodType:
        add(hash, contents, value.__func__, False, depth)
        mix(contents, id(value.__self__))
    elif cls is FunctionType:
        mix(hash, <uintptr_t>PyFunction_GET_CODE(value))
        if depth and PyFunction_GET_CLOSURE(value) != NULL:
            for cell in <tuple>PyFunction_GET_CLOSURE(value):
                mix(contents, <uintptr_t>PyCell_GET(cell))
    elif (reader := reader_of(value)) is None:
        mix(contents, 0 if PyObject_CheckBuffer(value) else id(value))  # host arrays come and go
    else:
        try:
            count = (<ArrayReader>reader).read(value, words)
        except Exception:  # the walk will say what is wrong with it
            return 0
        is_fed |= words[2] & ON_THE_HOST == ON_THE_HOST
        for index in range(ADDRESS_WORD + is_fed, count):
            mix(hash, words[index])
    return 0


cdef Key key_of(object function, Arguments* arguments, uint64_t fed_positions, frozenset fed_names) except *:
    cdef Key key = Key(0, 0)
    cdef Py_ssize_t index
    add(&key.structure, &key.identity, function, False, DEEPEST)
    for index in range(arguments.count):
        is_fed = index < 64 and fed_positions >> index & 1
        add(&key.structure, &key.identity, <object>arguments.values[index], is_fed, DEEPEST)
    for index in range(arguments.keyword_count):
        if not is_ours(arguments, index):
            name = <object>PyTuple_GET_ITEM(arguments.keywords, index)
            value = <object>arguments.values[arguments.count + index]
            add(&key.structure, &key.identity, value, name in fed_names, DEEPEST)
    mix(&key.identity, key.structure)
    return key


def hashes(Call call, uint64_t fed_positions, frozenset fed_names):
    cdef Arguments arguments
    call.unpack(&arguments)
    cdef Key key = key_of(call.function, &arguments, fed_positions, fed_names)
    return key.structure, key.identity
