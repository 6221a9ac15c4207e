"""Tables that the interpreter's compiled code consults, so that no Python code is seen to read them."""

from __future__ import annotations

import codecs
import copyreg
import encodings
import gc
from typing import Any

from cuda_graphkit.cache.reasons import Kind, Refusal, Refused

FROZEN = Refusal(
    Kind.INPUT,
    "it uses a codec, and `gc.freeze()` has hidden their registry from the check",
    remedy="Import cuda_graphkit before freezing",
)


def _find_codec_tables() -> tuple[list[Any], dict[str, Any]] | None:
    """The search functions and the error handlers. Only the collector can tell where they are."""
    search, strict = encodings.search_function, codecs.strict_errors
    holders = gc.get_referrers(search, strict)
    paths = [each for each in holders if type(each) is list and each[0] is search]
    handlers = [each for each in holders if type(each) is dict and each.get("strict") is strict]
    return (paths[0], handlers[0]) if len(paths) == len(handlers) == 1 else None


CODEC_TABLES = _find_codec_tables()  # now, since servers freeze the collector once they have started


def list_codecs() -> list[Any]:
    if CODEC_TABLES is None:
        raise Refused(FROZEN)
    searches, handlers = CODEC_TABLES
    return [*searches, *handlers, *handlers.values()]


def list_reducers() -> list[Any]:
    return [*copyreg.dispatch_table, *copyreg.dispatch_table.values()]
