"""Decides how far guards look into the modules and classes of the standard and the array libraries.

A named value there is guarded by identity, so a patched function is detected. Its contents are guarded only
in the two cases below, because libraries change their private caches all the time.
"""

from __future__ import annotations

import builtins
import sys
from typing import Any

from cuda_graphkit import interop
from cuda_graphkit.cache.state.origins import Origin, is_definition, module_of, origin_of
from cuda_graphkit.cache.state.rules import rule_of


def is_users(holder: Any, name: str, value: Any) -> bool:
    """Return whether a user could have put `value` there, or could reach their own state through it."""
    return (
        is_definition(value)
        or (origin_of(module := module_of(value)) is Origin.USER and module is not None)
        or (holder is vars(builtins) and name != "_" and not callable(value))
        or any(library.is_public_state(name) for library in interop.libraries())
    )


def is_plain_data(name: str, value: Any) -> bool:
    """Return whether `value` is public data like ``sys.argv``, guarded once the user's code names it."""
    is_code = callable(value) or hasattr(type(value), "__get__")
    is_plain = origin_of(module_of(value)) is Origin.STANDARD and not (is_code or rule_of(value).by_identity)
    return is_plain and not name.startswith("_") and value is not sys.modules
