"""Makes a decoding step of transformers the same call for every length of its key-value cache.

A growing cache changes the shapes of only three things: the mask, the cache's update and the attention. So
the model is given stand-ins for its cache and its padding mask, which record what is asked of them. Wrappers
in transformers' two registries then do that work on the real objects, as eager steps between segments. The
kernels are eager's own. A model that uses a stand-in in any other way raises TypeError, and is not adapted.

The module also tells the tracer how a tokenizer's batch is read. Import it only once transformers has been
imported.
"""

from __future__ import annotations

import copy
import threading
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
import transformers
from transformers import cache_utils

from cuda_graphkit.interop.transfers import this_thread
from cuda_graphkit.interop.versions import CACHE_KEYWORDS

GROWING_LAYERS = {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}
# A static cache replays whole, unless it has this layer, which counts on the host.
COUNTING_LAYERS = {cache_utils.StaticSlidingWindowLayer}
KNOWN_LAYERS = {*GROWING_LAYERS, *COUNTING_LAYERS, cache_utils.StaticLayer}

# These arguments of an encoder-decoder stay in place for a whole prompt, and so would seem to stay for good.
NEW_FOR_EACH_PROMPT = ("outer_cache", "encoder_outputs", "attention_mask")

# Given a name, this returns an item of `data`. Given an index, it returns one of the tokenizer's own objects.
BATCH_LOOKUP = transformers.BatchEncoding.__getitem__.__code__

# The name of a real object, followed by the methods to call on it in turn, each with its arguments.
Recipe = tuple[Any, ...]


class RealObjects(threading.local):
    """Has the present step's "cache" and "padding", and its masks by number. Only eager steps read them."""

    by_name: dict[Hashable, Any]


_real = RealObjects()


def _follow(recipe: Recipe) -> Any:
    value = _real.by_name[recipe[0]]
    for name, args, kwargs in recipe[1:]:
        value = None if value is None else getattr(value, name)(*args, **kwargs)
    return value


class StandIn:
    """Refuses every use that its subclass does not provide."""

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        raise TypeError(f"the model uses `{name}` of its cache or its mask outside the attention")


class Deferred(StandIn):
    """A value that depends on the cache's length. An eager step computes it from its `recipe`."""

    def __init__(self, *recipe: Any) -> None:
        self.recipe = recipe

    def __bool__(self) -> NoReturn:
        raise TypeError("the model branches on the length of its cache")

    def __eq__(self, other: object) -> bool:
        return bool(self)

    __hash__ = object.__hash__


class Padding(Deferred):
    """Stands for the 2-d attention mask, which models only convert on its way to the mask function."""

    ndim = 2
    shape = StandIn(), StandIn()
    __class__ = property(lambda self: torch.Tensor)

    def to(self, *args: Any, **kwargs: Any) -> Padding:
        return Padding(*self.recipe, ("to", args, kwargs))

    def view(self, *args: Any) -> Padding:
        return Padding(*self.recipe, ("view", args, {}))


class CacheFacts(NamedTuple):
    """All that a model may know about its cache, besides the length."""

    cls: type
    is_sliding: tuple[bool, ...]
    is_compileable: bool


class PendingCache(StandIn):
    """Stands for the cache. Its length is a 0-d device tensor, as a static cache's is."""

    __class__ = property(lambda self: self._cls)

    def __init__(self, facts: CacheFacts, length: torch.Tensor) -> None:
        self._cls, self.is_sliding, self.is_compileable = facts.cls, [*facts.is_sliding], facts.is_compileable
        self.is_linear = self.is_dummy = [False] * len(self)  # None of KNOWN_LAYERS is.
        self.length, self.mask_count = length, 0
        self.has_grown, self.update_arguments = False, list[tuple[tuple[Any, ...], dict[str, Any]]]()

    def __len__(self) -> int:
        return len(self.is_sliding)

    def get_seq_length(self, layer_idx: int = 0) -> torch.Tensor:
        if self.has_grown:
            raise TypeError("the model asks for the length of its cache between two layers")
        return self.length

    def get_query_offset(self, *args: Any, **kwargs: Any) -> Deferred:
        return Deferred("cache", ("get_query_offset", args, kwargs))

    def get_mask_sizes(self, *args: Any, **kwargs: Any) -> tuple[Deferred, ...]:
        sizes = "cache", ("get_mask_sizes", args, kwargs)
        return tuple(MaskSize(self, *sizes, ("__getitem__", (index,), {})) for index in (0, 1))

    def update(self, *args: Any, **kwargs: Any) -> tuple[States, States]:
        self.has_grown = True
        self.update_arguments.append((args, kwargs))
        return States(self), States(self)


class MaskSize(Deferred):
    """Stands for the length or the offset of the keys, and leads the mask function to their cache."""

    def __init__(self, cache: PendingCache, *recipe: Any) -> None:
        self.cache, self.recipe = cache, recipe


class States(StandIn):
    """Stands for the keys or the values that the cache's latest update would have returned."""

    def __init__(self, cache: PendingCache) -> None:
        self.cache = cache


def _as_eager_step(function: Callable[..., Any], *args: Any) -> Any:
    if this_thread.call_eagerly is None:
        return function(*args)
    return this_thread.call_eagerly(function, args, {}, may_raise=False)


def _make_mask(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    size = kwargs.get("kv_length")
    if type(size) is not MaskSize:
        return original(*args, **kwargs)
    recipes = {name: each.recipe for name, each in kwargs.items() if issubclass(type(each), Deferred)}
    known = {name: each for name, each in kwargs.items() if name not in recipes}
    size.cache.mask_count += 1
    _as_eager_step(_make_real_mask, original, size.cache.mask_count, known, recipes)
    return Deferred(size.cache.mask_count)


def _make_real_mask(
    original: Callable[..., Any], number: int, known: dict[str, Any], recipes: dict[str, Recipe]
) -> None:
    _real.by_name[number] = original(**known, **{name: _follow(each) for name, each in recipes.items()})


def _attend(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if len(args) < 4 or type(args[2]) is not States:
        return original(*args, **kwargs)
    module, query, keys, values, *rest = args
    if type(values) is not States or len(keys.cache.update_arguments) != 1:
        raise TypeError("the model does not attend once to each update of its cache")
    mask = rest.pop(0) if rest else kwargs.pop("attention_mask")
    masks = (None, mask.recipe) if type(mask) is Deferred else (mask, None)
    update = keys.cache.update_arguments.pop()
    return _as_eager_step(_update_and_attend, original, module, query, *update, *masks, tuple(rest), kwargs)


def _update_and_attend(
    original: Callable[..., Any],
    module: Any,
    query: Any,
    update_args: tuple[Any, ...],
    update_kwargs: dict[str, Any],
    mask: Any,
    mask_recipe: Recipe | None,
    rest: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    keys, values = _real.by_name["cache"].update(*update_args, **update_kwargs)
    return original(
        module, query, keys, values, _follow(mask_recipe) if mask_recipe else mask, *rest, **kwargs
    )


def _register_wrappers() -> None:
    """Wrap each registered function for good, since guards would notice wrappers that came and went."""
    for registry, wrapper in (
        (transformers.AttentionInterface(), _attend),
        (transformers.AttentionMaskInterface(), _make_mask),
    ):
        for name, function in registry.items():
            if getattr(function, "func", None) is not wrapper:
                registry.register(name, partial(wrapper, function))


def decode(
    model: Callable[..., Any],
    facts: CacheFacts,
    length: torch.Tensor,
    outer_cache: Any,
    cache_name: str,
    padding_name: str | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call the model on stand-ins. An encoder-decoder's `outer_cache` has all but the growing part."""
    given = cache = PendingCache(facts, length)
    if outer_cache is not None:
        given = copy.copy(outer_cache)
        given.self_attention_cache = cache
    padding = {padding_name: Padding("padding")} if padding_name else {}
    result = model(*args, **kwargs, **padding, **{cache_name: given})
    names = [name for name in CACHE_KEYWORDS if isinstance(result, dict) and dict.get(result, name) is given]
    if cache.update_arguments or len(names) != 1:
        raise TypeError(
            "the model does not attend to each update of its cache, and return that cache by name"
        )
    result[names[0]] = None
    return result, names[0]


class DecodingStep:
    """One call of a model whose cache holds tokens. `kind` is equal for calls that go the same way."""

    def __init__(
        self, function: Callable[..., Any], model: Any, args: Any, kwargs: Mapping[str, Any]
    ) -> None:
        self._function, self._args, self._kwargs = function, args, dict(kwargs)
        self._cache_name = _cache_name(kwargs)
        self._given = self._kwargs.pop(self._cache_name)
        self._cache = _growing_part(self._given)
        name = "decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask"
        # Without a mask, some of these decoders would make one of ones, which needs the cache's length.
        is_absent = model.config.is_encoder_decoder and kwargs.get(name) is None
        self._padding_name = name if is_absent or getattr(kwargs.get(name), "ndim", None) == 2 else None
        self._padding = self._kwargs.pop(name, None) if self._padding_name else None
        self.kind = len(args), *((key, each is True, type(each)) for key, each in kwargs.items())

    def prepare_for_trial(self) -> Callable[[], object]:
        """Return a function that puts the cache back as it is now."""
        _register_wrappers()
        # Only static layers change their tensors in place.
        backup = copy.deepcopy if self._cache.is_compileable else copy.copy
        return partial(setattr, self._cache, "layers", [*map(backup, self._cache.layers)])

    def run(self, call: Callable[..., Any]) -> Any:
        """Make the step through `call`, which takes a function and its arguments."""
        cache, outer_cache = self._cache, None
        if cache is not self._given:
            outer_cache = copy.copy(self._given)
            outer_cache.self_attention_cache = None
        facts = CacheFacts(type(cache), tuple(cache.is_sliding), cache.is_compileable)
        length, device = cache.get_seq_length(), cache.layers[0].keys.device
        length = length.clone() if torch.is_tensor(length) else torch.full((), length, device=device)
        outer_step = vars(_real).get("by_name", {})
        _real.by_name = {"cache": cache, "padding": self._padding}
        try:
            names = self._cache_name, self._padding_name
            result, name = call(
                decode, self._function, facts, length, outer_cache, *names, *self._args, **self._kwargs
            )
        finally:
            _real.by_name = outer_step
        result[name] = self._given
        return result


def _cache_name(kwargs: Mapping[str, Any]) -> str:
    return next((name for name in CACHE_KEYWORDS if kwargs.get(name) is not None), "")


def _growing_part(cache: Any) -> Any:
    return cache.self_attention_cache if type(cache) is cache_utils.EncoderDecoderCache else cache


def is_decoding(model: Any, kwargs: Mapping[str, Any]) -> bool:
    """Return whether a call of `model` with these arguments is a step that DecodingStep is made for."""
    cache = _growing_part(given := kwargs[_cache_name(kwargs)])
    if type(cache) not in (cache_utils.DynamicCache, cache_utils.StaticCache) or cache.offloading:
        return False
    if torch.is_grad_enabled() or model.training or not hasattr(model, "generate"):
        return False
    layers = set(map(type, cache.layers))
    has_all_layers = cache.is_initialized and (cache is given or all(given.is_updated.values()))
    return bool(has_all_layers and layers <= KNOWN_LAYERS and layers & (GROWING_LAYERS | COUNTING_LAYERS))


def without_compiling(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return arguments for `generate` that keep it from compiling the model for a static cache."""
    given = kwargs.get("generation_config")
    configs = (given, getattr(model, "generation_config", None))
    choices = (
        kwargs.get("cache_implementation"),
        *(getattr(each, "cache_implementation", None) for each in configs),
    )
    if not (any(choices) or getattr(kwargs.get(_cache_name(kwargs)), "is_compileable", False)):
        return kwargs
    if given is None:
        return {"disable_compile": True, **kwargs}
    given = copy.copy(given)
    given.disable_compile = True
    return {**kwargs, "generation_config": given}
