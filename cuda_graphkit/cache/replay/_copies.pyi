from typing import final

@final
class Copies: ...
