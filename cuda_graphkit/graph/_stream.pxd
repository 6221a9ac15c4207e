from cuda_graphkit._driver.api cimport CUstream


cdef int read_stream(object stream, CUstream* result) except -1
