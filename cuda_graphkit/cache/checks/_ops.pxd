from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int32_t, uint8_t, uint64_t


cpdef enum Op:
    TYPE
    SETTINGS    # each edge's key is called
    ENTRIES     # a dict: the edges are its keys and values in turn
    ITEMS       # a list or a tuple
    MEMBERS     # a set
    GLOBALS     # a dict, in which each edge's key is looked up
    ATTRIBUTES  # the same, of the object's own dict
    FIELDS      # each edge's key is a descriptor or a getter
    LISTED      # `first` lists the edges' values
    ARRAY       # `first` is its reader and `second` its words
    IDENTITY    # `first` is a weak reference to it
    SAME        # it is the object in register `number`
    HOLD        # Python code may run before its other guards
    OPERAND     # it goes to place `number` of the operands


cpdef enum Flag:
    QUICK = 1        # an array that is read without running Python code
    ANY_ADDRESS = 2
    ANY_NAME = 4     # any new attribute counts, named or not
    TRUSTED = 8      # a library's namespace, whose keys are taken to be the same while their number is


cdef struct Edge:
    PyObject* key
    PyObject* constant  # NULL if the value goes to a register, or does not count
    int32_t register    # negative if it does not
    int32_t offset      # of a field that is a plain pointer in its holder, or 0


cdef struct Guard:
    uint8_t op, flags, has_shortcut
    int32_t register, edge_count, first_edge
    PyTypeObject* cls
    uint64_t number  # for a dict, its version when its edges were last read
    Py_ssize_t size
    PyObject* first
    PyObject* second
