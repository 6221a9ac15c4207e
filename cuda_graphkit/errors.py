"""The exceptions and the warning that cuda_graphkit raises. UpdateError is with the graphs' updates."""


class GraphKitError(Exception):
    """Base of every error that is particular to this package."""


class CudaError(GraphKitError):
    """A driver call failed. ``code`` is its ``CUresult``."""

    def __init__(self, message: str, code: int = 999) -> None:
        super().__init__(message)
        self.code = code


class UnavailableError(GraphKitError):
    """The driver, or a library beside it, is missing or too old. The message says what to install."""


class ClosedError(GraphKitError):
    """A graph, executable or node was used after it or its owner was closed."""


class CaptureError(GraphKitError):
    """Work could not be captured as a graph."""


class AuditError(GraphKitError):
    """A fresh capture differs from the cached graph, or a padded call from the unpadded one."""


class DocumentError(GraphKitError, ValueError):
    """A graph document was rejected. ``path`` is the JSON path of the fault.

    ``kind`` is "syntax", "format", "version", "structure", "tensors", "duplicate", "reference", "cycle"
    or "limit".
    """

    def __init__(self, kind: str, path: str, problem: str) -> None:
        super().__init__(kind, path, problem)
        self.kind, self.path = kind, path

    def __str__(self) -> str:
        return f"{self.path}: {self.args[2]}."


class TraceError(GraphKitError, ValueError):
    """A trace cannot be read, or cannot be joined with these graphs. The message says what to do."""


class ReproError(GraphKitError):
    """An execution cannot be rerun, or a recording, archive or plan is damaged."""


class EagerFallbackWarning(RuntimeWarning):
    """A cached call ran eagerly, for the reason that the message gives."""
