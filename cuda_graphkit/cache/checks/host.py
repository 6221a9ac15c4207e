"""The parts of the standard library that reach outside the process's objects: clocks, chance, files."""

from __future__ import annotations

import gc
import inspect
import sys
import weakref
from types import CodeType, FrameType, MethodDescriptorType, ModuleType, WrapperDescriptorType
from typing import Any

from cuda_graphkit.cache.checks.origins import Origin, origin_of, package_of
from cuda_graphkit.cache.checks.rules import rule_of
from cuda_graphkit.cache.checks.snapshot import Snapshot
from cuda_graphkit.cache.reasons import Kind, Refusal

VOUCH = "or name it in `ignore=` if it has no bearing on the work"
CALENDAR = frozenset({"now", "today", "utcnow"})
TERMINAL = frozenset({"print", "input", "breakpoint"})
FRAME_TABLES = frozenset({"f_locals", "f_globals", "f_builtins"})
OUTSIDE_MODULES = frozenset(
    {"_io", "io", "posix", "_socket", "_ssl", "_queue", "sqlite3", "_sqlite3", "mmap", "select"}
)
# Their compiled functions read only their arguments, and state that is followed. No others are trusted.
PURE_MODULES = frozenset(
    {"math", "cmath", "_math_integer", "_statistics", "decimal", "_decimal", "array", "_struct", "_ctypes"}
    | {"_operator", "itertools", "_functools", "_collections", "_bisect", "_heapq", "_typing", "_types"}
    | {"_sre", "_string", "unicodedata", "_codecs", "binascii", "_json", "_pickle", "marshal"}
    | {"_hashlib", "_hmac", "_md5", "_sha1", "_sha2", "_sha256", "_sha512", "zlib", "_lzma", "_zstd"}
    | {"_abc", "_weakref", "_contextvars", "_warnings", "_imp", "_opcode", "_stat"}
)
# The exceptions among those, by module and name. Unpickling finds any class, by a name in its data.
IMPURE = frozenset(
    {("functools", "cache_info"), ("_weakref", "getweakrefcount"), ("_weakref", "getweakrefs")}
    | {("_pickle", "loads"), ("_pickle", "load"), ("_ctypes", "get_errno"), ("_ctypes", "set_errno")}
)
HARMLESS = frozenset(
    {"sleep", "getpid", "fspath", "cpu_count", "text_encoding", "putenv", "unsetenv"}
    | {"_path_normpath", "_path_splitroot_ex", "getdefaultencoding", "getfilesystemencoding"}
    | {"getfilesystemencodeerrors", "_getframe", "_getframemodulename", "exc_info", "exception", "intern"}
    | {"audit", "getsizeof", "is_finalizing", "collect", "allocate_lock", "get_ident", "get_native_id"}
    | {"getrecursionlimit", "get_int_max_str_digits"}  # which are settings of every call
)
# What Python code of the standard library does to other threads, or learns of them.
THREADING = {
    "notify": "waking another thread",
    "active_count": "counting the threads",
    "enumerate": "listing the threads",
}
# Where the standard library starts to import a module, and to show a warning. What follows is its own affair.
IMPORTING, WARNING = "_find_and_load", "_showwarnmsg"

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


def module_name(builtin: Any) -> str:
    owner = builtin.__self__
    if issubclass(type(owner), ModuleType):
        return str(owner.__name__)
    cls = owner if issubclass(type(owner), type) else type(owner)
    defining = next((each for each in cls.__mro__[::-1] if builtin.__name__ in vars(each)), cls)
    return package_of(defining.__module__)


def is_noteworthy(builtin: Any) -> bool:
    module, name = module_name(builtin), builtin.__name__
    if (module, name) in IMPURE:
        return True
    if module in ("builtins", "datetime"):
        return name in TERMINAL | CALENDAR
    is_standard_function = type(builtin.__self__) is ModuleType and module in sys.stdlib_module_names
    is_unknown = is_standard_function and module not in PURE_MODULES and origin_of(module) is Origin.STANDARD
    reaches_outside = name not in HARMLESS and (
        is_unknown or module in OUTSIDE_MODULES or module == "_random"
    )
    return reaches_outside or rule_of(builtin.__self__).hides_state


def refusal_for_builtin(builtin: Any, snapshot: Snapshot) -> Refusal | None:
    if not is_noteworthy(builtin):
        return None
    module, name, owner = module_name(builtin), builtin.__name__, builtin.__self__
    if module == "_random" or name in ("urandom", "getrandom"):
        return RANDOM
    if module in ("time", "datetime"):
        return reads_clock(f"{name}()", "")
    is_in_memory = module not in OUTSIDE_MODULES or type(owner).__name__ in ("StringIO", "BytesIO")
    is_made_by_call = id(owner) not in snapshot.records and id(owner) not in snapshot.unvisited
    if is_in_memory and rule_of(owner).hides_state and is_made_by_call and (module, name) not in IMPURE:
        return None
    return outside(f"`{name}()`")


def hidden_method(value: object, name: str) -> Any:
    """The compiled method of that name, bound, if it works on state that `value` keeps to itself."""
    method: Any = inspect.getattr_static(type(value), name, None) if rule_of(value).hides_state else None
    is_compiled = type(method) is (WrapperDescriptorType if name == "__next__" else MethodDescriptorType)
    return method.__get__(value, type(value)) if is_compiled else None


def is_lock(value: object) -> bool:
    return type(value).__name__ in ("lock", "SemLock", "RLock")


def refusal_for_code(code: CodeType, namespace: dict[str, Any]) -> Refusal | None:
    module = namespace.get("__name__")
    if module == "random":
        return RANDOM
    if code.co_name == WARNING:
        return SHOWS_A_WARNING
    if module == "inspect" and "f_locals" in code.co_names:
        return reads_frames("f_locals", "")
    if module == "logging" and code.co_name == "_log":
        return outside("logging")
    return outside(THREADING[code.co_name]) if module == "threading" and code.co_name in THREADING else None


def is_collectors(code: CodeType) -> bool:
    return any(getattr(callback, "__code__", None) is code for callback in gc.callbacks)


def follows_a_death(frame: FrameType) -> bool:
    """A finaliser runs below whichever code has dropped its object, and is given the dead reference."""
    return frame.f_code is weakref.finalize.__call__.__code__ and frame.f_locals["_"] is not None


def outside(operation: str) -> Refusal:
    detail = f"{operation} reaches outside the call, which a replay would not"
    return Refusal(Kind.IRREVERSIBLE, detail, remedy=f"Move it out of the function, {VOUCH}")


def reads_clock(operation: str, place: str) -> Refusal:
    remedy = f"Pass the time as an argument, {VOUCH}"
    return Refusal(Kind.HOST_SOURCE, f"`{operation}` reads the clock", place, remedy)


def advanced(path: str) -> Refusal:
    detail = f"it advances the iterator `{path}`, which a replay would not"
    return Refusal(Kind.IRREVERSIBLE, detail, remedy="Take the item outside the function, and pass it in")


def reads_frames(name: str, place: str) -> Refusal:
    detail = f"`{name}` reaches outside the call, to variables that no check follows"
    return Refusal(Kind.INPUT, detail, place, "Pass them as arguments")


def host_read(operation: str, place: str) -> Refusal:
    return Refusal(Kind.HOST_READ, f"`{operation}` reads a value to the host", place, "Return the tensor")
