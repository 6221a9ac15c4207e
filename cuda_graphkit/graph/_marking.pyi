import threading
from collections.abc import Sequence
from types import FrameType
from typing import final

from cuda_graphkit.graph._capture import OpenCapture
from cuda_graphkit.graph._graph import Graph
from cuda_graphkit.graph._labels import label

class ThreadState(threading.local):
    labels: list[object]
    captures: dict[int, OpenCapture]
    def __init__(self) -> None: ...

@final
class Span:
    def __new__(cls, labels: Sequence[label]) -> Span: ...
    def end(self) -> None: ...

state: ThreadState
captures_anywhere: dict[int, OpenCapture]

def enter_label(label: label, nearby: FrameType | tuple[object, ...]) -> None: ...
def leave_label() -> None: ...
def inherit_labels(graph: Graph) -> None: ...
