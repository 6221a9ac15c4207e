from enum import IntEnum

OPENING_NAMES: frozenset[str]

class Access(IntEnum):
    LOOKUP = 0
    REQUEST = 1
    STORE = 2
    DELETION = 3
    IDENTITY = 4
    CALL = 5
    HANDOVER = 6
