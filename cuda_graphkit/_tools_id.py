"""The one place that knows how a tools ID is laid out. NVIDIA does not promise it, so a test checks it."""


def split_tools_id(tools_id: int) -> tuple[int, int]:
    """Return the ID of the graph or executable, and the node's number in it."""
    return tools_id >> 32, tools_id & 0xFFFFFFFF


def join_tools_id(owner_id: int, number: int) -> int:
    return owner_id << 32 | number
