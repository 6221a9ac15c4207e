"""GraphDocument: reading, writing and the schema."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec

from cuda_graphkit._files import write_atomically
from cuda_graphkit._gc import collector_paused
from cuda_graphkit.document._ids import TensorId, Tid, Uid, next_gid
from cuda_graphkit.document._names import graph_title
from cuda_graphkit.document._validate import validate
from cuda_graphkit.document.model import Count, Edge, Executable, GraphBody, Node, Part, Tensor
from cuda_graphkit.errors import DocumentError

FORMAT: Literal["cuda_graphkit.graph"] = "cuda_graphkit.graph"
Version = Literal["2.0", "2.1", "2.2"]
VERSIONS = get_args(Version)
MOST_BYTES = 256 << 20


class Header(msgspec.Struct):
    format: Any = None
    version: Any = None


class GraphDocument(Part, dict=True, gc=True):
    """A graph's structure, which can be kept, shown and compared without a GPU.

    ``graphs[0]`` is the graph itself; a node's ``children`` are positions in ``graphs``.
    """

    format: Literal["cuda_graphkit.graph"]
    version: Version
    process: Count
    recorded_gid: Count = msgspec.field(name="gid")
    graphs: list[GraphBody]
    executables: list[Executable]
    tensors: list[Tensor]
    name: str | None = None  # from version 2.2

    @property
    def gid(self) -> int:
        """This document's number in this process. ``recorded_gid`` is its number where it was made."""
        gid: int = self.__dict__.get("local_gid", self.recorded_gid)
        return gid

    @property
    def id(self) -> int:
        """The driver's ID of the graph, in the process that it was exported from."""
        return self.graphs[0].id

    @property
    def title(self) -> str:
        """The graph's name, which for a cached graph is its function's, and its ID."""
        return graph_title(self.name, self.id)

    @property
    def nodes(self) -> list[Node]:
        """The top-level nodes, in the order in which they were added."""
        return self.graphs[0].nodes

    @property
    def edges(self) -> list[Edge]:
        """The dependencies between the top-level nodes, by their local IDs."""
        return self.graphs[0].edges

    def _check(self) -> None:
        """Validate a document that has just been decoded, and give it a gid of this process."""
        validate(self.graphs, self.executables, self.tensors)
        self.__dict__["local_gid"] = next_gid()

    def to_json(self) -> str:
        """The document as JSON text, which `from_json` reads."""
        return msgspec.json.encode(self, enc_hook=int).decode()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the document, so that `path` holds either all of it or what it held before."""
        write_atomically(Path(path), self.to_json() + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> GraphDocument:
        """Read and check a file, or raise DocumentError."""
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MOST_BYTES:
                raise _too_large()
            return cls.from_json(file.read(MOST_BYTES + 1))

    @classmethod
    def from_json(cls, text: str | bytes) -> GraphDocument:
        """Read and check a document, or raise DocumentError."""
        if not isinstance(text, str | bytes):
            raise TypeError(
                f"from_json takes JSON text, not a {type(text).__name__}. For a file, use load()."
            )
        if len(text) > MOST_BYTES:
            raise _too_large()
        try:
            text = text.decode("utf-8-sig") if isinstance(text, bytes) else text.removeprefix("\ufeff")
            _check_header(text)
            with collector_paused():
                document = msgspec.json.decode(text, type=cls, dec_hook=decode_id)
                document._check()
        except UnicodeError as error:
            raise DocumentError("syntax", "$", "the text is not UTF-8. Save the file as UTF-8") from error
        except RecursionError as error:
            raise DocumentError("limit", "$", "the JSON nests far deeper than any document does") from error
        except msgspec.ValidationError as error:
            problem, _, place = str(error).partition(" - at ")
            path = place.rpartition("`$")[2].rstrip("`")
            kind = "tensors" if path.startswith(".tensors") else "structure"
            raise DocumentError(kind, f"${path}", f"{problem}. Export the graph again") from error
        except msgspec.DecodeError as error:
            raise DocumentError(
                "syntax", "$", f"{error}. Check that the file is whole, and is JSON"
            ) from error
        return document


def version_for(graphs: list[GraphBody], tensors: list[Tensor], name: str | None = None) -> Version:
    """The oldest version that can hold these, so that more releases can read the file."""
    if name is not None or any(tensor.block_scale_tid is not None for tensor in tensors):
        return "2.2"
    kernels = (node.kernel for graph in graphs for node in graph.nodes if node.kernel)
    return "2.1" if any(kernel.attributes for kernel in kernels) else "2.0"


def _too_large() -> DocumentError:
    return DocumentError(
        "limit", "$", f"a document takes at most {MOST_BYTES >> 20} MiB. Export a smaller graph"
    )


def decode_id(cls: type, value: object) -> TensorId:
    if type(value) is not int or not -(2**63) <= value < 2**63:
        raise TypeError("Expected a 64-bit integer")
    return Tid(value) if cls is Tid else Uid(value)


def _check_header(text: str) -> None:
    try:
        header = msgspec.json.decode(text, type=Header)
    except msgspec.ValidationError:
        header = Header()
    if header.format != FORMAT:
        raise DocumentError(
            "format", "$.format", f'this is not a "{FORMAT}" document. Make one with Graph.to_json()'
        )
    version = header.version
    if not isinstance(version, str) or not re.fullmatch(r"[0-9]{1,9}\.[0-9]{1,9}", version):
        raise DocumentError("version", "$.version", f'expected a version such as "2.0", not {version!r:.40}')
    if version.startswith("1."):
        raise DocumentError(
            "version",
            "$.version",
            "version 1 refers to tensors by name, so it cannot be upgraded safely. Export the graph again",
        )
    if version not in VERSIONS:
        raise DocumentError(
            "version",
            "$.version",
            f"version {version} is unknown; this release reads up to {VERSIONS[-1]}. Upgrade cuda_graphkit",
        )


def json_schema() -> str:
    schema = msgspec.json.schema(GraphDocument, schema_hook=lambda _: {"type": "integer"})
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
    return msgspec.json.format(msgspec.json.encode(schema, order="sorted"), indent=1).decode() + "\n"
