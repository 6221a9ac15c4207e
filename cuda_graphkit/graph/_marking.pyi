import threading
from types import FrameType

from cuda_graphkit.graph._capture import OpenCapture
from cuda_graphkit.graph._graph import Graph
from cuda_graphkit.graph._labels import label

class ThreadState(threading.local):
    labels: list[object]
    captures: dict[int, OpenCapture]
    def __init__(self) -> None: ...

state: ThreadState

def enter_label(label: label, nearby: FrameType | tuple[object, ...]) -> None: ...
def leave_label() -> None: ...
def inherit_labels(graph: Graph) -> None: ...
