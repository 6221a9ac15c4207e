from cuda_graphkit.cache._words cimport Signature


cdef int put_value(Signature signature, object value) except -1
cdef int put_callable(Signature signature, object function, object first) except -1
