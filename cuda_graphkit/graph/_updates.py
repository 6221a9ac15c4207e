"""Changes single nodes of an executable, and explains the updates that the driver refuses.

The driver cannot read parameters back from an executable, so its Source records each change.
"""

from __future__ import annotations

import ctypes
import itertools
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from cuda_graphkit._driver import calls
from cuda_graphkit.errors import CudaError
from cuda_graphkit.graph._driver_params import copy_struct, fill_struct, kernel_struct
from cuda_graphkit.graph._numbering import Source, source_of
from cuda_graphkit.graph._params import function_of
from cuda_graphkit.graph.params import (
    MEMORY_TYPES,
    CopyEndpoint,
    CopyParams,
    FillParams,
    KernelParams,
    NodeType,
)

if TYPE_CHECKING:
    from cuda_graphkit.graph._exec import GraphExec
    from cuda_graphkit.graph._graph import Graph, GraphNode

INVALID_VALUE, NOT_SUPPORTED, UPDATE_FAILURE = 1, 801, 910
CHANGEABLE = (NodeType.KERNEL, NodeType.MEMCPY, NodeType.MEMSET)
LAUNCH_ATTRIBUTES = ("cluster", "cooperative", "priority")
# By CUgraphExecUpdateResult.
REFUSALS = {
    2: "the topology changed",
    3: "a node's type changed",
    4: "a kernel's function changed",
    5: "a parameter changed that cannot be updated",
    6: "a node's type or configuration does not allow updates",
    7: "a kernel's function changed in an unsupported way",
    8: "a launch attribute changed that cannot be updated",
}


class UpdateError(CudaError):
    """An update of an executable was refused, and the executable runs what it ran before.

    ``node`` is the offending node, or None where no single node is at fault.
    """

    def __init__(self, message: str, reason: str = "", node: GraphNode | None = None) -> None:
        super().__init__(message, UPDATE_FAILURE)
        self.reason = reason
        self.node = node


def graph_refusal(graph: Graph, result: int, culprit: int) -> UpdateError:
    reason = REFUSALS.get(result, f"the driver gave reason {result}")
    node, place = _locate(graph, culprit) if culprit else (None, "")
    where = f" at {place}" if node is not None else ""
    return UpdateError(
        f"The executable cannot be updated: {reason}{where}. Instantiate the new graph instead.", reason, node
    )


def _locate(graph: Graph, address: int) -> tuple[GraphNode | None, str]:
    for index, node in enumerate(graph.nodes):
        if int(node.handle) == address:
            name = params.name if isinstance(params := node.params, KernelParams) else node.type.name.lower()
            return node, f"node {index} ({name})"
        if node.type is NodeType.GRAPH:
            inner, place = _locate(node.child_graphs[0], address)
            if inner is not None:
                return inner, f"{place} inside node {index}"
    return None, ""


def _node_refusal(node: GraphNode, reason: str) -> UpdateError:
    return UpdateError(
        f"{node!r} cannot be changed in this executable: {reason}. Instantiate a new graph instead.",
        reason,
        node,
    )


def _find(executable: GraphExec, node: GraphNode) -> tuple[Source, int, int]:
    """Return the executable's source, the node's position in it, and its handle in the first graph.

    The driver knows an executable's nodes by those of the graph that it was instantiated from.
    """
    source, first = source_of(executable), executable._first_source
    if node.type not in CHANGEABLE:
        raise TypeError(f"Only kernel, copy and fill nodes can be changed, not {node!r}. Use update(graph).")
    if not first or not first.is_unchanged() or not (source is first or source.is_unchanged()):
        raise _node_refusal(
            node, "the graph that it was made from is unknown or closed, or has other nodes now"
        )
    address = int(node.handle)
    position = source.positions.get(address, first.positions.get(address))
    if position is None:
        raise ValueError(f"This executable does not run {node!r}. Pass a node of its own graph.")
    return source, position, first.addresses[position]


def _call(name: str, executable: GraphExec, node: GraphNode, *args: object) -> None:
    try:
        calls.call(name, executable.handle, *args)
    except CudaError as error:
        if error.code not in (INVALID_VALUE, NOT_SUPPORTED, UPDATE_FAILURE):
            raise
        raise _node_refusal(node, "the driver does not allow this change") from error


def wait_for_launches(executable: GraphExec) -> None:
    """Wait for an upload, which follows all launches. A wait for the device would break an open capture."""
    with calls.relaxed_capture_mode():
        stream = calls.call("cuStreamCreate", calls.NON_BLOCKING)
        try:
            executable.upload(stream)
            calls.call("cuStreamSynchronize", stream)
        finally:
            calls.call("cuStreamDestroy", stream)


def set_enabled(executable: GraphExec, node: GraphNode, enabled: bool) -> None:
    if enabled not in (True, False):
        raise TypeError(f"enabled is True or False, not {enabled!r}.")
    source, position, original = _find(executable, node)
    _call("cuGraphNodeSetEnabled", executable, node, original, int(enabled))
    source.disabled = source.disabled - {position} if enabled else source.disabled | {position}
    source.revision += 1


def update_node(executable: GraphExec, node: GraphNode, changes: dict[str, Any]) -> None:
    source, position, original = _find(executable, node)
    old: Any = source.updated.get(position) or node.from_handle(source.addresses[position]).params
    if unknown := changes.keys() - old._fields:
        raise TypeError(f"{node!r} has no parameter {min(unknown)!r}. It has {', '.join(old._fields)}.")
    new = old._replace(**{name: _checked(name, value, old) for name, value in changes.items()})
    try:
        if isinstance(new, KernelParams):
            new = _completed(old, new, node, changes.get("name"))
            arguments = (ctypes.c_char_p * len(new.arguments))(*new.arguments)
            name, args = "Kernel", [kernel_struct(new, new.function, arguments)]
        elif isinstance(new, CopyParams):
            name, args = "Memcpy", [copy_struct(new), calls.call("cuCtxGetCurrent")]
        elif isinstance(new, FillParams):
            name, args = "Memset", [fill_struct(new), calls.call("cuCtxGetCurrent")]
    except OverflowError as error:
        raise ValueError(f"One of {', '.join(changes)} is out of range for {node!r}: {error}.") from None
    _call(f"cuGraphExec{name}NodeSetParams", executable, node, original, *args)
    source.updated[position] = new
    source.revision += 1
    if "function" in changes:
        source.kernel_owners[position] = changes["function"]


def _checked(name: str, value: Any, old: Any) -> Any:
    """Return a field's new value in the form that ``GraphNode.params`` gives it."""
    if name == "function":
        return function_of(value)
    if name == "arguments":
        return _arguments(value, old.arguments)
    if name in ("source", "destination"):
        if not isinstance(value, CopyEndpoint) or value.memory not in MEMORY_TYPES:
            raise TypeError(f"{name} is a CopyEndpoint, such as node.params.{name}._replace(address=...).")
        return CopyEndpoint._make(map(_checked, value._fields, value, itertools.repeat(None)))
    if name in ("name", "memory", *LAUNCH_ATTRIBUTES):
        return value
    is_triple = name in ("grid", "block", "extent", "offset")
    try:
        if not is_triple:
            return operator.index(value)
        sizes = [*map(operator.index, value if isinstance(value, tuple | list) else [value])]
        x, y, z = sizes + [int(name != "offset")] * (3 - len(sizes))
        return x, y, z
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} is {'up to three ints' if is_triple else 'an int'}, not {value!r}."
        ) from None


def _arguments(given: Any, old: tuple[bytes, ...]) -> tuple[bytes, ...]:
    if isinstance(given, Mapping):
        if unknown := given.keys() - range(len(old)):
            raise ValueError(f"The kernel has {len(old)} arguments, and none at {unknown.pop()!r}.")
        given = [given.get(index, data) for index, data in enumerate(old)]
    try:
        return tuple(memoryview(each).tobytes() for each in given)
    except TypeError:
        raise TypeError(
            "arguments is a sequence, or a dict by position, of bytes or of NumPy or ctypes scalars. "
            "A Python number has no size: write np.float32(0.5), or np.uint64(address) for a pointer."
        ) from None


def _completed(old: KernelParams, new: KernelParams, node: GraphNode, given_name: object) -> KernelParams:
    """Check the new launch against its function, and return it with that function's name."""
    if fixed := [field for field in LAUNCH_ATTRIBUTES if getattr(new, field) != getattr(old, field)]:
        raise _node_refusal(node, f"{fixed[0]} is a launch attribute, which the driver cannot update")
    name = calls.call("cuFuncGetName", new.function).decode(errors="replace")
    if given_name not in (None, name):
        raise ValueError(f"A node's name is that of its function, {name}. Pass function= to run another.")
    replies = (calls.bindings().cuFuncGetParamInfo(new.function, index) for index in itertools.count())
    wanted = [size for _, _, size in itertools.takewhile(lambda reply: not reply[0], replies)]
    sizes = [len(data) for data in new.arguments]
    # Arguments that were launched as one buffer may lack the last one's padding.
    if sizes != wanted and (new.function, sizes) != (old.function, [len(data) for data in old.arguments]):
        raise ValueError(f"The arguments of {name} have {wanted} bytes, and these have {sizes}.")
    padded = tuple(data.ljust(size, b"\0") for data, size in zip(new.arguments, wanted, strict=True))
    return new._replace(name=name, arguments=padded)
