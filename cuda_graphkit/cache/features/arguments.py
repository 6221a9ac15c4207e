"""What the dispatcher hands a call to if its arguments may have to change."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from cuda_graphkit.cache._dispatch import Dispatcher, dispatch_prepared
from cuda_graphkit.cache.checks._ambient import call_on_stream
from cuda_graphkit.cache.checks._call import Call
from cuda_graphkit.cache.features.buckets.runner import Buckets
from cuda_graphkit.cache.features.numbers import Numbers
from cuda_graphkit.graph._stream import stream_handle


def _on_stream_of(call: Call, handle: Callable[[Call], Any]) -> Any:
    return handle(call) if call.stream is None else call_on_stream(stream_handle(call.stream), handle, call)


class ArgumentPreparer:
    """One cache's numbers and buckets. With graphs turned off, numbers still become arrays."""

    def __init__(self, cache: Dispatcher) -> None:
        options = cache._misses.options
        self._cache: Callable[[], Any] = weakref.ref(cache)
        self._numbers = Numbers(options.copy_inputs)
        self._buckets = options.bucket_spec and cache._enabled and Buckets(options.bucket_spec, cache._misses)

    def _dispatch(self, call: Call) -> Any:
        return dispatch_prepared(self._cache(), call)

    def run(self, call: Call) -> Any:
        return _on_stream_of(call, self._run)

    def _run(self, call: Call) -> Any:
        if self._numbers.names:
            call = self._numbers.on_device(call)
        return self._buckets.run(call, self._dispatch) if self._buckets else self._dispatch(call)

    def capture_buckets(self, example: Call) -> None:
        _on_stream_of(example, self._capture_buckets)

    def _capture_buckets(self, example: Call) -> None:
        if self._buckets:
            self._buckets.capture_all(self._numbers.on_device(example), self._dispatch)
