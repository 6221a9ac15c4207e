from typing import Any

class Resource:
    @property
    def handle(self) -> Any: ...
    @property
    def closed(self) -> bool: ...
