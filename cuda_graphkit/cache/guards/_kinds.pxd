from cpython.object cimport PyObject, PyTypeObject
from libc.stdint cimport int32_t, uint8_t, uint64_t


# A guard looks at one object. Its *edges* are the values that it finds there, in order.
cpdef enum GuardKind:
    TYPE_MATCH      # only its class, which a guard of any other kind may check too
    SETTINGS        # a library's settings: each edge's key is a function that reads one
    DICT_ITEMS      # its keys and values in turn
    SEQUENCE_ITEMS  # of a list or a tuple
    SET_MEMBERS
    GLOBALS         # a dict, in which each edge's key is looked up
    ATTRIBUTES      # the same, of the object's own dict
    FIELDS          # slots and properties: each edge's key is a descriptor or a getter
    LISTED_VALUES   # whatever `getter` lists
    ARRAY_MATCH     # `reader` gives its address, layout and device, which have to be `words`
    ID_MATCH        # it is the object of the weak `reference`
    ALIAS_MATCH     # it is the object in register `target`
    # These two check nothing.
    HOLD            # keeps the object alive, since Python code may run before its other guards
    OPERAND         # passes the object to the program, at position `target`


cpdef enum Flag:
    QUICK = 1        # an array that is read without running Python code
    ANY_ADDRESS = 2
    ANY_NAME = 4     # any new attribute fails the guard, even if no code names it
    TRUSTED = 8      # a library's namespace, whose keys are taken to be the same while their number is


cdef struct Edge:
    PyObject* key
    PyObject* constant  # NULL if the value goes to a register, or is not checked
    int32_t register    # negative if the value goes to none
    # For a field, its offset if it is a plain pointer, or 0. For a name, its index in `seen_keys`, or -1.
    int32_t offset


# The fields up to `key_order` are those of `Guard` in listing.py.
cdef struct Guard:
    uint8_t kind, flags, has_shortcut
    int32_t register, edge_count, first_edge, target
    PyTypeObject* cls
    PyObject* getter
    PyObject* reader
    PyObject* words
    PyObject* reference
    PyObject* known_keys
    PyObject* key_order
    uint64_t version  # of a dict, when its edges were last read
    Py_ssize_t size   # of a namespace, when its keys were last read
    PyObject* seen_keys  # a tuple of a namespace's keys that have passed, or NULL
