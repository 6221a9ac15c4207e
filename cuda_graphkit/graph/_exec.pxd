cimport cython

from cuda_graphkit.graph._graph cimport Graph
from cuda_graphkit.graph._resource cimport Resource


@cython.final
cdef class GraphExec(Resource):
    cdef readonly Graph _graph
    cdef object _graph_owners
