from collections.abc import Iterable
from typing import final

from cuda_graphkit.cache.replay.steps import FeedStep
from cuda_graphkit.interop.base import Region

@final
class Feeds:
    def __new__(cls, feeds: Iterable[FeedStep], fixed_memory: Iterable[Region]) -> Feeds: ...
