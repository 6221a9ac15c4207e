# cython: boundscheck=False, wraparound=False
"""Hashes a call, to choose the guards that are worth checking. No result ever depends on a hash.

Calls that one entry serves have the same `structure`. They tend to have the same `identity` too, which
includes what the arguments hold, and so distinguishes a repeated call from a similar one. The `location` adds
the addresses of the arrays that could have static inputs.
"""

from cpython.buffer cimport PyObject_CheckBuffer
from cpython.dict cimport PyDict_Next
from cpython.object cimport Py_TYPE, PyObject, PyObject_Hash
from cpython.type cimport PyType_IsSubtype
from libc.stdint cimport uint64_t, uintptr_t

from cuda_graphkit.cache.state._arrays cimport ADDRESS_WORD, MOST_WORDS, ArrayReader
from cuda_graphkit.cache.state._call cimport Arguments, Call, is_ours

from collections import UserDict
from types import FunctionType, MethodType

from cuda_graphkit.cache.state.rules import rule_of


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
cdef bint recent_may_move = False


cdef inline void mix(uint64_t* hash, uint64_t word) noexcept:
    hash[0] = (hash[0] ^ word) * 0x9E3779B97F4A7C15ULL
    hash[0] ^= hash[0] >> 29


cdef inline ArrayReader reader_of(object value):
    global recent_type, recent_reader, recent_may_move
    if type(value) is not recent_type:
        rule = rule_of(value)
        if rule.reader is None:
            return None
        recent_type, recent_reader, recent_may_move = type(value), rule.reader, rule.library is not None
    return recent_reader


cdef int add(Key* key, uint64_t* hash, object value, int depth) except -1:
    """Mix a type, a number or an array's layout into `hash`, and contents and ids into the identity."""
    cdef uint64_t words[MOST_WORDS]
    cdef Py_ssize_t index, count, position = 0
    cdef PyObject* name
    cdef PyObject* item
    cls = type(value)
    mix(hash, <uintptr_t>Py_TYPE(value))
    if value is None or cls is int or cls is float or cls is str or cls is bool:
        mix(hash, <uint64_t>PyObject_Hash(value))
    elif cls is tuple or cls is list:
        for each in value[:WIDEST] if depth else ():
            add(key, &key.identity, each, depth - 1)
    elif cls is dict:
        while depth and position < WIDEST and PyDict_Next(value, &position, &name, &item):
            add(key, &key.identity, <object>item, depth - 1)
    elif cls is MethodType:
        add(key, hash, value.__func__, depth)
        mix(&key.identity, id(value.__self__))
    elif cls is FunctionType:
        mix(hash, <uintptr_t>PyFunction_GET_CODE(value))
        if depth and PyFunction_GET_CLOSURE(value) != NULL:
            for cell in <tuple>PyFunction_GET_CLOSURE(value):
                mix(&key.identity, <uintptr_t>PyCell_GET(cell))
    elif (reader := reader_of(value)) is None:
        if PyType_IsSubtype(cls, UserDict) and depth:  # as a tokeniser's batch is
            return add(key, hash, object.__getattribute__(value, "__dict__").get("data"), depth - 1)
        mix(&key.identity, 0 if PyObject_CheckBuffer(value) else id(value))  # a host array's id varies
    else:
        may_move = recent_may_move
        try:
            count = (<ArrayReader>reader).read(value, words)
        except Exception:  # the snapshot will report what is wrong with the array
            return 0
        if words[2] & ON_THE_HOST != ON_THE_HOST:
            mix(&key.location if may_move else hash, words[ADDRESS_WORD])
        for index in range(ADDRESS_WORD + 1, count):
            mix(hash, words[index])
    return 0


cdef Key key_of(object function, Arguments* arguments) except *:
    cdef Key key = Key(0, 0, 0)
    cdef Py_ssize_t index
    add(&key, &key.structure, function, DEEPEST)
    for index in range(arguments.count + arguments.keyword_count):
        if index < arguments.count or not is_ours(arguments, index - arguments.count):
            add(&key, &key.structure, <object>arguments.values[index], DEEPEST)
    mix(&key.identity, key.structure)
    mix(&key.location, key.identity)
    return key


def hashes(Call call):
    cdef Arguments arguments
    call.unpack(&arguments)
    cdef Key key = key_of(call.function, &arguments)
    return key.structure, key.identity, key.location


def addresses_of(tuple arrays):
    return [reader_of(each).address_of(each) for each in arrays]
