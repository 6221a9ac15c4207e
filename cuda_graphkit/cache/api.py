"""GraphCache, the decorator, and the source of generations."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar, overload

from cuda_graphkit import interop
from cuda_graphkit.cache._dispatch import Dispatcher, Graphed
from cuda_graphkit.cache.branch import ForkHandler
from cuda_graphkit.cache.features.arguments import ArgumentPreparer
from cuda_graphkit.cache.features.breaks.path import describe_path
from cuda_graphkit.cache.features.decoding import Decoding
from cuda_graphkit.cache.features.passes.state import describe_trials
from cuda_graphkit.cache.features.passes.trial import Trial
from cuda_graphkit.cache.guards.listing import GuardInfo
from cuda_graphkit.cache.memory.resources import release_queue
from cuda_graphkit.cache.miss import MissHandler
from cuda_graphkit.cache.options import Keywords, Options, ignored, objects, parameter_names
from cuda_graphkit.cache.policy.decider import Miss
from cuda_graphkit.cache.policy.time_budget import TimeBudget
from cuda_graphkit.cache.reasons import Kind
from cuda_graphkit.cache.state._call import Call
from cuda_graphkit.cache.state.convention import convention_of
from cuda_graphkit.cache.state.rules import WRAPPERS
from cuda_graphkit.cache.table._table import KeyState
from cuda_graphkit.cache.trace._hooks import is_inside_a_cached_call
from cuda_graphkit.graph._stream import stream_handle

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from cuda_graphkit.document import GraphDocument
    from cuda_graphkit.graph import Graph, GraphExec

R = TypeVar("R")
DISABLE_VARIABLE = "CUDA_GRAPHKIT_DISABLE"

# Far above the small numbers that a program would pick for itself.
_generations = itertools.count(1 << 48)
WRAPPERS[Graphed] = "_function", "_stream"


class CacheStats(NamedTuple):
    """A cache's counts of calls and events, and the entries and bytes that it holds now.

    `eager` counts the calls that ran without a graph, and `bypassed_replays` the replays that a generation
    allowed without a check. The launch that follows a capture is not counted as a replay. `updates` are
    captures that could reuse an executable, and `failures` are calls that could not be captured. `bytes` is
    the size of the graphs' temporaries.
    """

    eager: int
    captures: int
    updates: int
    checked_replays: int
    bypassed_replays: int
    evictions: int
    failures: int
    audits: int
    entries: int
    bytes: int


class GraphCache(Dispatcher):
    """Captures calls as graphs and replays them. docs/cache.md has the contract and each option.

    Parameters
    ----------
    max_entries, max_bytes
        Bounds on the graphs kept and on their temporaries. By default, graphs leave room for the rest
        of the program, and take at most an eighth of what PyTorch can allocate, or else half the device.
    check
        "arguments" compares all that the call could read; "graph" captures on every unbypassed call.
    strict
        Raise CaptureError instead of warning and running eagerly.
    outputs
        "borrow" returns the graph's own arrays, which the next call overwrites, instead of copies.
    copy_inputs
        Names of parameters whose arrays are always copied to a fixed place, whatever their size. A number
        among them reaches the function as a 0-d device array.
    keep_alive
        Objects that the graphs use and that we cannot see. They outlive the last launch.
    audit
        Capture every Nth replay afresh, and raise AuditError if the graph differs.
    guard
        Make work that goes to the wrong stream fail the capture. That briefly forbids the default stream
        to all threads, so None turns it on only while no other thread is running.
    ignore
        Objects, and (object, name) pairs, that have no bearing on the work. They are not compared, and a
        replay does not change them.
    buckets
        The axes that vary and the sizes to pad them to, as in ``{"axes": "batch", "batch": [1, 8, 64]}``.
    overlap
        Let kernels that touch different memory run side by side, wherever that is measured to be faster.
    fuse
        Replace each run of element-wise kernels with one that has the same bits, wherever that is faster.
    """

    # With a __dict__, every `cache.run` would first be looked for in there.
    __slots__ = ("__weakref__",)

    def __init__(
        self,
        max_entries: int = 64,
        *,
        max_bytes: int | None = None,
        check: Literal["arguments", "graph"] = "arguments",
        strict: bool = False,
        outputs: Literal["copy", "borrow"] = "copy",
        copy_inputs: str | Iterable[str] = (),
        keep_alive: list[object] | tuple[object, ...] = (),
        audit: int = 0,
        guard: bool | None = None,
        ignore: list[object] | tuple[object, ...] = (),
        buckets: Mapping[str, Any] | None = None,
        overlap: bool = False,
        fuse: bool = False,
    ) -> None:
        options = Options(
            max_entries,
            max_bytes,
            check,
            strict,
            outputs,
            parameter_names(copy_inputs),
            objects(keep_alive),
            audit,
            guard,
            ignored(ignore),
            buckets,
            overlap,
            fuse,
        )
        self._misses = self._make_miss_handler(options)
        self._forks = ForkHandler(self._misses)
        self._trial = Trial(self._misses) if overlap or fuse else None
        self._enabled = os.environ.get(DISABLE_VARIABLE, "").lower() in ("", "0", "false", "no", "off")
        self._audit_period = audit
        self._named, self._pads = options.copy_inputs, options.bucket_spec is not None
        self._preparer = ArgumentPreparer(self) if options.copy_inputs or self._pads else None
        if self._enabled and self._preparer is None and check == "arguments":
            self._decoding = Decoding(self._misses.child_caches, self._misses.ignored)

    def _make_miss_handler(self, options: Options) -> MissHandler:
        return MissHandler(self._table, options, _ChildCache, None, has_pure_calls=False)

    @property
    def stats(self) -> CacheStats:
        """The counters as they stand now, including those of backward passes and submodules."""
        admission = self._misses.store.admission
        counters: list[int] = [getattr(self._table, name) for name in CacheStats._fields[:-2]]
        own = [*counters, len(admission.entries), admission.bytes]
        others = (each.stats for each in self._misses.child_caches.caches)
        return CacheStats._make(map(sum, zip(own, *others, strict=True)))

    def explain(self, key: Hashable) -> str:
        """Return why the latest call under `key` that missed the cache was not replayed."""
        if not self._enabled:
            return f"graphs are turned off by {DISABLE_VARIABLE}"
        state = self._table.states.get(key)
        if state is None:
            return "no call has been seen under this key"
        lines = [state.history.explain(), *describe_trials(state)]
        if self._decoding is not None and self._decoding.replays() and not state.history.warned:
            lines[0] = "a prompt runs eagerly until its shape has come several times"
        for number, entry in enumerate((each for each in state.entries() if each.segmented), 1):
            lines.append(f"path {number}, replayed {entry.replays} times: {describe_path(entry.info.trace)}")
        for feature in filter(None, (state.history.searches, self._decoding)):
            lines += feature.explain()
        for cache, subkey in self._misses.child_caches.keys_under([key]):
            other = cache.state_of(subkey)
            if other is not None and not other.history.is_submodule and other.history.refusal is not None:
                lines.append(f"{subkey.name} runs eagerly: {other.history.refusal}")
            trials = describe_trials(other) if other else ()
            lines += [each.replace(":", f" in {subkey.name}:", 1) for each in trials]
        return "\n".join(dict.fromkeys(lines))

    def capture_buckets(
        self, key: Hashable, function: Callable[..., Any], /, *args: Any, stream: object = None, **kwargs: Any
    ) -> None:
        """Capture every bucket now, on the example's arrays cut or repeated to fit.

        The function runs a few times for each, with its effects. Raises CaptureError if one fails.
        """
        if not self._pads:
            raise TypeError("capture_buckets needs a cache that was given buckets=.")
        self._preparer.capture_buckets(Call.of(key, function, args, kwargs, stream))

    def graphs(self, key: Hashable) -> list[tuple[Graph, GraphExec]]:
        """Return the graph and the executable of each segment of each entry under `key`, oldest first.

        The graphs of backward passes and submodules follow. All are borrowed: only the cache closes them,
        when it drops their entry. A change to an executable's nodes holds for later replays.
        """
        state = self._table.states.get(key)
        owned = [entry.resources for entry in (state.entries() if state else [])]
        own = [pair for resources in owned if resources.has_loaded_code() for pair in resources.lend()]
        others = self._misses.child_caches.keys_under([key])
        return own + [pair for cache, child_key in others for pair in cache.graphs(child_key)]

    def guards(self, key: Hashable) -> list[list[GuardInfo]]:
        """List what is checked before a replay, for each entry under `key`, oldest first."""
        state = self._table.states.get(key)
        compiled = (entry.guards for entry in (state.entries() if state else []))
        return [[] if each is None else list(each.listing.describe()) for each in compiled]

    def documents(self, key: Hashable) -> list[GraphDocument]:
        """Export each of ``graphs(key)``, with its inputs and results as tensors."""
        return [graph.to_document() for graph, _ in self.graphs(key)]

    def invalidate(self, key: Hashable) -> None:
        """Forget `key`: its graphs, its generation and its failures. Waits for its launches to end."""
        self._misses.forget([key])
        release_queue.sweep(wait=True)

    def clear(self) -> None:
        """Forget every key. The counters keep their values."""
        self._misses.forget(list(self._table.states))
        release_queue.sweep(wait=True)

    def _run_method(self, wrapper: Graphed[Any], method: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run a bound method of the module that `wrapper` wraps, or of one of its submodules."""
        if not self._enabled or is_inside_a_cached_call():
            return method(*args, **kwargs)
        if method.__name__ == "forward":
            return self.run(wrapper._key, method, *args, **{"stream": wrapper._stream, **kwargs})
        call = Call.of(wrapper._key, method, args, kwargs, None)
        miss = Miss(call, self._misses.decider.state_of(call))
        return self._misses.fallback.run_method(miss, wrapper._function, wrapper)

    def _reduce(self, wrapper: Graphed[Any]) -> str | tuple[Any, ...]:
        """A decorated function is pickled by its name, as it would be without the decorator."""
        with suppress(AttributeError, KeyError):
            name: str = vars(wrapper)["__qualname__"]
            if functools.reduce(getattr, name.split("."), sys.modules[wrapper.__module__]) is wrapper:  # type: ignore[comparison-overlap]
                return name
        return _unpickled, (wrapper._function, self._misses.options.keywords({}))

    def _wrap_alike(self, function: Callable[..., Any], stream: object, copies: dict[int, Any] | None) -> Any:
        return graphed(function, stream=stream, **self._misses.options.keywords(copies or {}))


class _ChildCache(GraphCache):
    """A cache for another's backward passes or submodules. It implements the protocol ChildCache."""

    __slots__ = ("_has_pure_calls", "_time_budget")

    def __init__(self, time_budget: TimeBudget, has_pure_calls: bool, /, **options: Any) -> None:
        self._time_budget, self._has_pure_calls = time_budget, has_pure_calls
        super().__init__(**options)

    def _make_miss_handler(self, options: Options) -> MissHandler:
        return MissHandler(self._table, options, _ChildCache, self._time_budget, self._has_pure_calls)

    def eager_calls(self) -> int:
        return self._table.eager

    def replays(self) -> int:
        return self._table.checked_replays + self.decoding_replays()

    def decoding_replays(self) -> int:
        return 0 if self._decoding is None else int(self._decoding.replays())

    def known_keys(self) -> list[Any]:
        return list(self._table.states)

    def state_of(self, key: Hashable) -> KeyState | None:
        return self._table.states.get(key)

    def add_submodule(self, key: Hashable, function: Callable[..., Any]) -> None:
        history = self._misses.decider.state_of(Call.of(key, function, (), {}, None)).history
        history.is_submodule, history.warned = True, frozenset(Kind)

    def forget(self, key: Hashable) -> None:
        self._misses.forget([key])


def _unpickled(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return graphed(function, **options)


def next_generation() -> int:
    """Return a nonzero generation that this process has not handed out before."""
    return next(_generations)


class Model(Protocol):
    """The methods by which a type checker recognises a PyTorch module, whose wrapper is typed as Any."""

    def state_dict(self) -> Any: ...
    def modules(self) -> Any: ...


class Decorator(Protocol):
    """The type that `graphed` returns when it is given only options."""

    @overload
    def __call__(self, function: Model, /) -> Any: ...
    @overload
    def __call__(self, function: Callable[..., R], /) -> Graphed[R]: ...


@overload
def graphed(function: Model, /, *, stream: object = None, **options: Unpack[Keywords]) -> Any: ...
@overload
def graphed(
    function: Callable[..., R], /, *, stream: object = None, **options: Unpack[Keywords]
) -> Graphed[R]: ...
@overload
def graphed(*, stream: object = None, **options: Unpack[Keywords]) -> Decorator: ...
def graphed(function: Any = None, /, *, stream: object = None, **options: Any) -> Any:
    """Put a function, method or module behind its own GraphCache, which takes the `options`.

    `stream` is the default for calls that give no ``stream=``. For a PyTorch module the result is a module
    that can be used in its place.
    """
    if function is None:
        return functools.partial(graphed, stream=stream, **options)
    if not callable(function):
        raise TypeError(
            f"graphed takes a function, not a {type(function).__name__}. Give options by keyword."
        )
    if "generation" in convention_of(function).keywords:
        raise TypeError(
            "The cache takes the keyword 'generation' for itself. Rename the function's parameter."
        )
    if stream is not None:
        stream_handle(stream)
    name = getattr(function, "__qualname__", type(function).__name__)
    wrapper = Graphed(GraphCache(**options), name, function, stream)
    functools.update_wrapper(wrapper, function, updated=())
    models = (library.wrap_model(function, wrapper) for library in interop.libraries())
    return next((model for model in models if model is not None), wrapper)
