"""Why a call is not replayed."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from enum import Enum, auto

from cuda_graphkit.errors import GraphKitError
from cuda_graphkit.interop.base import Uncacheable

log = logging.getLogger("cuda_graphkit")


class Kind(Enum):
    """The classes of refusal that the cache treats differently."""

    CONTEXT = auto()  # no driver, or a mode of a library's that a graph would bypass
    INPUT = auto()  # state that cannot be compared
    TOO_LARGE = auto()  # more state than is walked
    HOST_READ = auto()  # it waits for the device
    CAPTURE_FAILED = auto()
    DRIVER = auto()  # a failure that says nothing about the function
    DISTURBED = auto()  # another thread or a signal handler got in the way of a capture
    OUT_OF_MEMORY = auto()
    FREED = auto()  # a library has let go of something that the graph uses
    MISPLACED = auto()  # a static input was a mistake, and the next capture will do without it
    TOO_COSTLY = auto()  # the same, because of its size
    UNCOPYABLE = auto()  # something in copy_inputs
    UNPADDABLE = auto()
    HOST_CODE = auto()  # compiled code that we do not know, and that launches nothing
    HOST_SOURCE = auto()  # the clock or random numbers: a capture is right, once
    IRREVERSIBLE = auto()  # an effect that could not be taken back if a capture failed
    UNSTORABLE = auto()  # an effect or a result that a replay cannot make again
    BREAK = auto()  # what a marked function does, or is given
    HISTORY = auto()  # what its caller does with the gradients
    CHANGES_STATE = auto()  # it leaves its state as it never found it, as a counter does
    NEVER_REPEATS = auto()  # its callers do
    RAISED = auto()
    INTERNAL = auto()  # an adapter or the check itself failed

    @property
    def may_pass(self) -> bool:
        """Whether the same call could succeed later, so that it is worth another look now and then."""
        return self not in (Kind.HOST_READ, Kind.HOST_CODE, Kind.UNSTORABLE, Kind.BREAK, Kind.HISTORY)

    @property
    def spares_submodules(self) -> bool:
        """Whether parts of a model could replay all the same."""
        general = Kind.CONTEXT, Kind.DRIVER, Kind.OUT_OF_MEMORY, Kind.FREED, Kind.HISTORY, Kind.RAISED
        return self not in (*general, Kind.DISTURBED)

    @property
    def may_be_set_up(self) -> bool:
        """Whether it could be something that a program does only the first time."""
        return self in (Kind.HOST_SOURCE, Kind.IRREVERSIBLE, Kind.INTERNAL, Kind.DRIVER)


@dataclass(frozen=True)
class Refusal:
    """What is in the way, the user's line that it is on, and what would help."""

    kind: Kind
    detail: str
    place: str = ""
    remedy: str = ""

    @classmethod
    def of(cls, kind: Kind, reason: Uncacheable, place: str = "") -> Refusal:
        return cls(kind, reason.detail, place, reason.remedy)

    @classmethod
    def for_error(cls, error: BaseException) -> Refusal:
        """For anything that went wrong in our own code or an adapter's, which must not reach the caller."""
        if isinstance(error, Refused):
            return error.refusal
        if isinstance(error, Uncacheable):
            return cls.of(Kind.INPUT, error)
        if is_out_of_memory(error):
            return cls(
                Kind.OUT_OF_MEMORY,
                f"the device is out of memory ({first_line(error)})",
                remedy="Lower max_bytes",
            )
        if isinstance(error, GraphKitError):
            return cls(Kind.DRIVER, first_line(error))
        log.debug("a cached call runs eagerly after this failure", exc_info=error)
        detail = f"cuda_graphkit failed on it ({type(error).__name__}: {first_line(error)})"
        return cls(
            Kind.INTERNAL, detail, remedy="The logger 'cuda_graphkit' has the traceback at level DEBUG"
        )

    def at(self, place: str) -> Refusal:
        """With `place`, unless it has a better one."""
        return self if self.place else replace(self, place=place)

    def __str__(self) -> str:
        sentences = ". ".join(filter(None, (self.detail.rstrip("."), self.remedy.rstrip("."))))
        return f"{self.place}: {sentences}" if self.place else sentences


class Refused(Exception):
    """Carries a refusal up to the miss handler."""

    def __init__(self, refusal: Refusal) -> None:
        super().__init__(str(refusal))
        self.refusal = refusal


def is_out_of_memory(error: BaseException) -> bool:
    return (
        isinstance(error, MemoryError)
        or "OutOfMemory" in type(error).__name__
        or "OUT_OF_MEMORY" in first_line(error)
    )


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
