from cuda_graphkit._driver.api cimport CUfunction, CUgraphNode


cdef object read_params(CUgraphNode node, object node_type)
cdef list nested_graphs(CUgraphNode node, object node_type)
cdef CUfunction kernel_function(CUgraphNode node) except NULL
cdef bint supports_device_update(CUfunction function) except -1
