from libc.stdint cimport uint64_t

from cuda_graphkit._driver.api cimport CUstream
from cuda_graphkit.cache._words cimport Signature


cdef int current_stream(uint64_t libraries, int device, CUstream* result) except -1
cdef int put_ambient(Signature signature, object stream) except -1
