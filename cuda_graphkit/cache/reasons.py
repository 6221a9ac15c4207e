"""The reasons why a call is not replayed."""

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
    TOO_LARGE = auto()  # too much state to check, or too much memory
    HOST_READ = auto()  # the call waits for the device
    CAPTURE_FAILED = auto()
    DRIVER = auto()  # a failure that says nothing about the function
    DISTURBED = auto()  # another thread or a signal handler interfered with a capture
    OUT_OF_MEMORY = auto()
    FREED = auto()  # a library has freed something that the graph uses
    MISPLACED = auto()  # a static input was a mistake, and the next capture will do without it
    TOO_COSTLY = auto()  # the same, because the copy is too large
    UNCOPYABLE = auto()  # an argument in copy_inputs cannot be copied
    UNPADDABLE = auto()
    HOST_CODE = auto()  # compiled code that we do not know, and that launches nothing
    HOST_SOURCE = auto()  # the clock or random numbers: a capture is right, once
    IRREVERSIBLE = auto()  # an effect that could not be taken back if a capture failed
    UNSTORABLE = auto()  # an effect or a result that a replay cannot make again
    BREAK = auto()  # a marked function's arguments or effects cannot be replayed
    HISTORY = auto()  # the caller uses autograd in a way that a replay cannot support
    CHANGES_STATE = auto()  # each call leaves a new state, as a counter does
    NEVER_REPEATS = auto()  # no call is like an earlier one
    RAISED = auto()
    INTERNAL = auto()  # an adapter or the check itself failed

    @property
    def may_be_temporary(self) -> bool:
        """Whether the same call could succeed later, so that it is retried now and then."""
        return self not in (Kind.HOST_READ, Kind.HOST_CODE, Kind.UNSTORABLE, Kind.BREAK, Kind.HISTORY)

    @property
    def spares_submodules(self) -> bool:
        """Whether a model's submodules could replay although the whole model cannot."""
        general = Kind.CONTEXT, Kind.DRIVER, Kind.OUT_OF_MEMORY, Kind.FREED, Kind.HISTORY, Kind.RAISED
        return self not in (*general, Kind.DISTURBED)

    @property
    def may_be_set_up(self) -> bool:
        """Whether the cause could be something that a program does only on its first call."""
        return self in (Kind.HOST_SOURCE, Kind.IRREVERSIBLE, Kind.INTERNAL, Kind.DRIVER)

    @property
    def consequence(self) -> str:
        others = {Kind.UNCOPYABLE: "does not copy an input", Kind.UNPADDABLE: "runs without padding"}
        return others.get(self, "runs eagerly")


# For a refusal that has no more particular remedy.
REMEDIES = {
    Kind.UNCOPYABLE: "Remove that name from copy_inputs",
    Kind.UNPADDABLE: "Pad its arguments yourself",
    Kind.MISPLACED: "Keep that array at one address",
    Kind.TOO_COSTLY: "Update that array in place",
    Kind.DISTURBED: "If this keeps happening, hold a lock around the graphed call",
    Kind.FREED: "Nothing is needed, since a later call captures it again",
    Kind.DRIVER: "A later call tries again. If that fails too, see `cuda-graphkit doctor`",
    Kind.CONTEXT: "Make the first calls without it",
}
GENERAL_REMEDY = "Move that step out of the function, or mark it with `gk.eager`"


@dataclass(frozen=True)
class Refusal:
    """The reason why a call is not replayed, the line of the user's code that causes it, and a remedy."""

    kind: Kind
    detail: str
    place: str = ""
    remedy: str = ""

    @classmethod
    def of(cls, kind: Kind, reason: Uncacheable, place: str = "") -> Refusal:
        return cls(kind, reason.detail, place, reason.remedy)

    @classmethod
    def for_error(cls, error: BaseException) -> Refusal:
        """Convert an exception from our own code or an adapter's, which must not reach the caller."""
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
        """Return this refusal with `place`, unless it already has one."""
        return self if self.place else replace(self, place=place)

    def with_a_remedy(self) -> Refusal:
        return self if self.remedy else replace(self, remedy=REMEDIES.get(self.kind, GENERAL_REMEDY))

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
