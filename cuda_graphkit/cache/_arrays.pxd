from cuda_graphkit.cache._layout cimport Layout
from cuda_graphkit.cache._words cimport Signature


cdef bint put_array(Signature signature, object array, Layout layout) except -1
cdef int put_buffer(Signature signature, object array, Layout layout) except -1
