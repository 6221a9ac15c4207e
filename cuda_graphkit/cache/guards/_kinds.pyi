from enum import IntEnum

class GuardKind(IntEnum):
    TYPE_MATCH = 0
    SETTINGS = 1
    DICT_ITEMS = 2
    SEQUENCE_ITEMS = 3
    SET_MEMBERS = 4
    GLOBALS = 5
    ATTRIBUTES = 6
    FIELDS = 7
    LISTED_VALUES = 8
    ARRAY_MATCH = 9
    ID_MATCH = 10
    ALIAS_MATCH = 11
    HOLD = 12
    OPERAND = 13

class Flag(IntEnum):
    QUICK = 1
    ANY_ADDRESS = 2
    ANY_NAME = 4
    TRUSTED = 8
