"""Refusals for uses of the standard library that a replay would skip: clocks, randomness, I/O and locks."""

from __future__ import annotations

import gc
import io
import sys
from types import CodeType, ModuleType
from typing import Any

from cuda_graphkit.cache.reasons import Kind, Refusal
from cuda_graphkit.cache.state.origins import Origin, origin_of, origin_of_namespace, package_of
from cuda_graphkit.cache.state.records import Record
from cuda_graphkit.cache.state.rules import READING_MODULES, rule_of
from cuda_graphkit.cache.state.snapshot import Snapshot

OR_IGNORE = "or name it in `ignore=` if it has no bearing on the work"
CALENDAR = frozenset({"now", "today", "utcnow"})
TERMINAL = frozenset({"print", "input", "breakpoint"})
FRAME_TABLES = frozenset({"f_locals", "f_globals", "f_builtins"})
OUTSIDE_MODULES = frozenset(
    {"_io", "io", "posix", "_socket", "_ssl", "_queue", "sqlite3", "_sqlite3", "mmap", "select"}
)
# Other standard modules, such as `logging`, take locks only to protect their own tables.
LOCK_MODULES = frozenset({"threading", "queue", "multiprocessing", "concurrent", "contextlib"})
# The compiled functions of these modules read only their arguments. No other standard module is trusted.
PURE_MODULES = frozenset(
    {"math", "cmath", "_math_integer", "_statistics", "decimal", "_decimal", "array", "_struct", "_ctypes"}
    | {"_operator", "itertools", "_functools", "_collections", "_bisect", "_heapq", "_typing", "_types"}
    | {"_sre", "_string", "unicodedata", "_codecs", "binascii", "_json", "_pickle", "marshal"}
    | {"_hashlib", "_hmac", "_md5", "_sha1", "_sha2", "_sha256", "_sha512", "zlib", "_lzma", "_zstd"}
    | {"_abc", "_weakref", "_contextvars", "_warnings", "_imp", "_opcode", "_stat"}
)
# The impure functions of trusted modules. Unpickling can reach any class, by a name in its data.
IMPURE = frozenset({("_pickle", "loads"), ("_pickle", "load"), ("numpy", "fromfile")})
# Functions of the other standard modules that are safe to skip in a replay.
HARMLESS = frozenset(
    {"getpid", "fspath", "cpu_count", "text_encoding", "_path_normpath", "_path_splitroot_ex"}
    | {"getdefaultencoding", "getfilesystemencoding", "getfilesystemencodeerrors", "getencoding"}
    | {"_getframe", "_getframemodulename", "exc_info", "exception", "intern", "audit", "getsizeof"}
    | {"is_finalizing", "collect", "allocate_lock", "get_ident", "get_native_id", "getrecursionlimit"}
)
# The standard library's entry points for importing a module and showing a warning. Their insides go untraced.
IMPORTING, WARNING = "_find_and_load", "_showwarnmsg"

CALLING_ITERATOR = type(iter(int, 1))  # as in `iter(queue.get, None)`

RANDOM = Refusal(
    Kind.HOST_SOURCE,
    "it draws random numbers on the host, which a replay would repeat",
    remedy="Draw them on the device, or outside the function",
)
SHOWS_A_WARNING = Refusal(
    Kind.IRREVERSIBLE,
    "it issues a warning on every call, which a replay would not",
    remedy="Mend its cause, or have `warnings.filterwarnings` ignore it",
)
TAKES_A_LOCK = Refusal(
    Kind.IRREVERSIBLE,
    "it uses a lock, which a replay would not",
    remedy="Take the lock around the graphed call instead",
)


def module_name(builtin: Any) -> str:
    owner = builtin.__self__
    if issubclass(type(owner), ModuleType):
        return package_of(owner.__name__)
    cls = owner if issubclass(type(owner), type) else type(owner)
    defining = next((each for each in cls.__mro__[::-1] if builtin.__name__ in vars(each)), cls)
    return package_of(defining.__module__)


def is_noteworthy(builtin: Any) -> bool:
    """Return whether `refusal_for_builtin` could refuse some call of `builtin`."""
    module, name, owner = module_name(builtin), builtin.__name__, builtin.__self__
    if (module, name) in IMPURE or _is_lock(owner):
        return True
    if module in ("builtins", "datetime"):
        return name in TERMINAL | CALENDAR
    is_standard_function = type(owner) is ModuleType and module in sys.stdlib_module_names
    is_unknown = is_standard_function and module not in PURE_MODULES and origin_of(module) is Origin.STANDARD
    reaches_outside = name not in HARMLESS and (
        is_unknown or module in OUTSIDE_MODULES or module == "_random"
    )
    return reaches_outside or rule_of(owner).hides_state


def refusal_for_builtin(builtin: Any, caller: dict[str, Any], snapshot: Snapshot) -> Refusal | None:
    """Return the refusal, if any, for a noteworthy builtin called by code whose globals are `caller`."""
    module, name, owner = module_name(builtin), builtin.__name__, builtin.__self__
    if _is_lock(owner):
        is_private = (
            origin_of_namespace(caller) is Origin.STANDARD
            and package_of(caller["__name__"]) not in LOCK_MODULES
        )
        return None if is_private else TAKES_A_LOCK
    if module == "_random" or name in ("urandom", "getrandom"):
        return RANDOM
    if module in ("time", "datetime") and name != "sleep":
        return reads_clock(f"{name}()", "")
    is_in_memory = module not in OUTSIDE_MODULES or isinstance(owner, io.StringIO | io.BytesIO)
    is_made_by_call = id(owner) not in snapshot.records and id(owner) not in snapshot.unvisited
    if is_in_memory and rule_of(owner).hides_state and is_made_by_call and (module, name) not in IMPURE:
        return None
    return outside(f"`{name}()`")


def _is_lock(value: object) -> bool:
    return type(value).__name__ in ("lock", "SemLock", "RLock")


def is_readable_file(record: Record) -> bool:
    """Return whether the object is like a file or a cursor, which a loop reads without any hook event."""
    value, base = record.value, record.rule.base
    is_iterator = package_of(base.__module__) in READING_MODULES and hasattr(base, "__next__")
    if base is CALLING_ITERATOR:
        return True
    if value is sys.stdout or value is sys.stderr:
        return False
    return is_iterator and (not isinstance(value, io.IOBase) or (not value.closed and value.readable()))


def refusal_for_code(code: CodeType, namespace: dict[str, Any]) -> Refusal | None:
    module = namespace.get("__name__")
    if module == "random":
        return RANDOM
    if code.co_name == WARNING:
        return SHOWS_A_WARNING
    return outside("logging") if module == "logging" and code.co_name == "_log" else None


def is_gc_callback(code: CodeType) -> bool:
    return any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)


def outside(operation: str) -> Refusal:
    detail = f"{operation} reaches outside the call, which a replay would not"
    return Refusal(Kind.IRREVERSIBLE, detail, remedy=f"Move it out of the function, {OR_IGNORE}")


def reads_clock(operation: str, place: str) -> Refusal:
    remedy = f"Pass the time as an argument, {OR_IGNORE}"
    return Refusal(Kind.HOST_SOURCE, f"`{operation}` reads the clock", place, remedy)


def advanced(path: str) -> Refusal:
    detail = f"it advances the iterator `{path}`, which a replay would not"
    return Refusal(Kind.IRREVERSIBLE, detail, remedy="Take the item outside the function, and pass it in")


def reads_frames(name: str, place: str) -> Refusal:
    detail = f"`{name}` reaches outside the call, to variables that no check follows"
    return Refusal(Kind.INPUT, detail, place, "Pass them as arguments")
