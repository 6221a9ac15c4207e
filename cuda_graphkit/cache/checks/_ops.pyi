from enum import IntEnum

class Op(IntEnum):
    TYPE = 0
    SETTINGS = 1
    ENTRIES = 2
    ITEMS = 3
    MEMBERS = 4
    GLOBALS = 5
    ATTRIBUTES = 6
    FIELDS = 7
    LISTED = 8
    ARRAY = 9
    IDENTITY = 10
    SAME = 11
    HOLD = 12
    OPERAND = 13

class Flag(IntEnum):
    QUICK = 1
    ANY_ADDRESS = 2
    ANY_NAME = 4
    TRUSTED = 8
