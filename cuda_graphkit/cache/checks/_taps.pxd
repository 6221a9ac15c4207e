cpdef enum Access:
    LOOKUP  # of an attribute, through the type's slot
    REQUEST  # by getattr or its like
    STORE
    DELETION
    IDENTITY  # by id or hash
    CALL  # of a builtin
    HANDOVER  # as an argument, to foreign compiled code

ctypedef bint (*Readiness)() noexcept
ctypedef int (*Hearer)(Access access, object subject, str name) except -1

cdef int open_taps(Readiness readiness, Hearer hearer) except -1
cdef bint tap(object owner, bint hides_state) except -1
cdef bint tap_foreign(object owner) except -1
cdef int close_taps() except -1
