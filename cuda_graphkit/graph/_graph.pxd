cimport cython

from cuda_graphkit._driver.api cimport CUgraphNode
from cuda_graphkit.graph._resource cimport Resource


@cython.final
cdef class Graph(Resource):
    cdef object node_references
    cdef public object _annotations
    cdef readonly object _sources
    cdef public int _probes

    cdef GraphNode node(self, CUgraphNode handle)


@cython.final
cdef class GraphNode(Resource):
    pass
