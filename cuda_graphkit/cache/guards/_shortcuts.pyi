from typing import final

@final
class Shortcuts: ...
