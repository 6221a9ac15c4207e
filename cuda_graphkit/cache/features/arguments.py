"""Puts a call's arguments in the form that ``copy_inputs`` and ``buckets`` ask for, before dispatch."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from cuda_graphkit.cache._dispatch import Dispatcher, dispatch_prepared
from cuda_graphkit.cache.features.buckets.runner import Buckets
from cuda_graphkit.cache.features.numbers import Numbers
from cuda_graphkit.cache.state._ambient import call_on_stream
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.graph._stream import stream_handle


def _on_stream_of(call: Call, handle: Callable[[Call], Any]) -> Any:
    return handle(call) if call.stream is None else call_on_stream(stream_handle(call.stream), handle, call)


class ArgumentPreparer:
    """Applies one cache's numbers and buckets to calls. Numbers become arrays even with graphs off."""

    def __init__(self, cache: Dispatcher) -> None:
        misses, options = cache._misses, cache._misses.options
        self._cache: Callable[[], Any] = weakref.ref(cache)
        self._numbers = Numbers(options.copy_inputs, misses) if options.copy_inputs else None
        self._buckets = (
            Buckets(options.bucket_spec, misses) if options.bucket_spec and cache._enabled else None
        )

    def run(self, call: Call) -> Any:
        """Replace the call's numbers, pad its arrays, and dispatch it."""
        return _on_stream_of(call, self._run)

    def capture_buckets(self, example: Call) -> None:
        """Capture every bucket, on the example's arrays cut or repeated to fit."""
        if self._buckets is not None:
            _on_stream_of(example, partial(self._buckets.capture_all, make_call=self._run))

    def _run(self, call: Call) -> Any:
        return self._numbers.run(call, self._pad) if self._numbers else self._pad(call)

    def _pad(self, call: Call) -> Any:
        return self._buckets.run(call, self._dispatch) if self._buckets else self._dispatch(call)

    def _dispatch(self, call: Call) -> Any:
        return dispatch_prepared(self._cache(), call)
