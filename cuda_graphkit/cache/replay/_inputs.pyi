from collections.abc import Iterable
from typing import final

from cuda_graphkit.cache.replay.steps import InputStep
from cuda_graphkit.interop.base import Region

@final
class InputCopies:
    def __new__(cls, input_steps: Iterable[InputStep], fixed_memory: Iterable[Region]) -> InputCopies: ...
