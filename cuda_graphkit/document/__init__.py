"""Graph JSON: the format, its reader, comparison and pictures. Nothing here needs a GPU."""

from cuda_graphkit.document._document import GraphDocument
from cuda_graphkit.document._ids import Tid, Uid

__all__ = ["GraphDocument", "Tid", "Uid"]
