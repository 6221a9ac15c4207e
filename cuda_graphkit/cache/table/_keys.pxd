from libc.stdint cimport uint64_t

from cuda_graphkit.cache.state._call cimport Arguments


cdef struct Key:
    uint64_t structure
    uint64_t identity
    uint64_t location


cdef Key key_of(object function, Arguments* arguments) except *
