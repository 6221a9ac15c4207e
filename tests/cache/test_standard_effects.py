"""What a call does through the standard library, and what the rest of the process may do meanwhile."""

import contextlib
import copy
import fnmatch
import gc
import html
import html.entities
import importlib
import importlib.util
import json
import locale
import logging
import mimetypes
import operator
import re
import sys
import tempfile
import threading
import typing
import warnings
import weakref
from functools import cache, partial

import numpy as np
import pytest
from changes import Plain
from kernels import Vector, add
from support import against_eager, replays, run_python, until_replayed

import cuda_graphkit as gk


@pytest.mark.parametrize("module", [tempfile, np], ids=["standard", "library"])
@pytest.mark.parametrize("mark", [1, json], ids=["a number", "a module"])
def test_an_assignment_in_a_librarys_namespace_is_stored(stream, monkeypatch, module, mark):
    monkeypatch.setattr(module, "a_mark", 0, raising=False)

    def program(wrap):
        def step():
            module.a_mark = mark
            add(x, 1, stream)

        x, step = Vector([0]), wrap(step)
        return [(setattr(module, "a_mark", 0), step(), module.a_mark, x.read()) for _ in range(6)]

    cached, texts = against_eager(program, stream=stream)
    assert texts == [] and replays(cached) == 4


def test_a_change_to_a_standard_table_is_stored(stream, monkeypatch):
    monkeypatch.setattr(mimetypes, "_db", mimetypes.MimeTypes())

    def program(wrap):
        x, seen = Vector([0]), []
        step = wrap(lambda: (mimetypes.add_type("a/b", ".zzq"), add(x, 1, stream)))
        for _ in range(6):
            mimetypes.add_type("c/d", ".zzq")
            seen.append((step(), mimetypes.guess_type("a.zzq"), x.read()))
        return seen

    assert replays(against_eager(program, stream=stream)[0]) >= 3


def test_finalisers_that_the_call_registers_all_run(stream):
    def program(wrap):
        x, holder, ended = Vector([0]), [Plain()], []
        step = wrap(lambda: (weakref.finalize(holder[0], ended.append, 1), add(x, 1, stream))[1])
        for _ in range(6):
            step()
        holder.clear()
        gc.collect()
        return ended, x.read()

    assert replays(against_eager(program, stream=stream)[0]) == 0


def test_a_librarys_finalisers_are_its_own(stream):
    library = {"__name__": "cuda.core", "weakref": weakref, "Plain": Plain}
    make = eval("lambda: (made := Plain(), weakref.finalize(made, len, ''))[0]", library)

    def step():
        add(x, make().gain, stream)

    x, cached, kept = Vector([0]), gk.graphed(step, stream=stream), []
    assert len(until_replayed(cached, lambda: (kept.append(make()), cached()))) == 3 and x.read() == [3]


def test_what_only_a_librarys_first_call_runs_is_not_checked(stream, monkeypatch):
    pending = [partial(html.unescape, "&amp;")]

    def step():
        any(map(operator.methodcaller("__call__"), pending))  # as compiled code calls it, with no frame
        add(x, 1, stream)

    x, cached = Vector([0]), gk.graphed(step, stream=stream, ignore=[pending])
    until_replayed(cached, lambda: (cached(), pending.clear()))
    monkeypatch.setitem(html.entities.html5, "zzq;", "z")
    cached()
    assert (x.read(), replays(cached)) == ([4], 2)


def test_a_call_that_turns_the_collector_off(stream):
    def program(wrap):
        x = Vector([0])
        step = wrap(lambda: (gc.disable(), add(x, 1, stream)))
        return [(step(), gc.isenabled(), gc.enable(), x.read()) for _ in range(6)]

    assert "`disable()`" in against_eager(program, stream=stream)[1][0]


def test_the_exception_that_the_caller_is_handling(stream):
    def program(wrap):
        x = Vector([0])
        step = wrap(lambda: add(x, 1 if sys.exc_info()[0] is None else 5, stream))
        for _ in range(4):
            step()
        try:
            raise KeyError
        except KeyError:
            step()
        return x.read()

    assert replays(against_eager(program, stream=stream)[0]) == 2


def test_a_number_in_the_locales_format(stream):
    x, before = Vector([0]), locale.setlocale(locale.LC_NUMERIC)
    cached = gk.graphed(lambda: add(x, len(f"{1000:n}"), stream), stream=stream)
    until_replayed(cached, cached)
    try:
        locale.setlocale(locale.LC_NUMERIC, "C.UTF-8" if before == "C" else "C")
        cached()
    finally:
        locale.setlocale(locale.LC_NUMERIC, before)
    assert replays(cached) == 1 and "the locale" in cached.explain()


WARNERS = {"Python": lambda: warnings.warn("old", RuntimeWarning, 1), "NumPy": lambda: np.float64(1) / 0}


@pytest.mark.parametrize("source", WARNERS)
@pytest.mark.parametrize(("action", "shown"), [("always", 6), ("default", 1), ("ignore", 0)])
def test_each_warning_that_eager_shows_is_shown(stream, source, action, shown):
    x = Vector([0])
    cached = gk.graphed(lambda: (WARNERS[source](), add(x, 1, stream))[1], stream=stream)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action, RuntimeWarning)
        warnings.simplefilter("ignore", gk.EagerFallbackWarning)
        for _ in range(6):
            cached()
    assert (len(caught), x.read(), replays(cached) > 0) == (shown, [6], action != "always")


def test_a_call_that_hides_its_own_warning_replays(stream):
    def step():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.warn("old", stacklevel=1)
        add(x, 1, stream)

    x, cached = Vector([0]), gk.graphed(step, stream=stream)
    assert len(until_replayed(cached, cached)) == 3 and x.read() == [3]


def test_what_the_rest_of_the_process_does_causes_no_capture(stream):
    @cache
    def has_plugin():
        with contextlib.suppress(ImportError):
            return importlib.import_module("a_plugin")

    def work(name):
        logging.getLogger(name).debug(typing.Optional[typing.Literal[name]])  # noqa: UP045
        words = json.loads(json.dumps([copy.deepcopy(name), threading.current_thread().name]))
        return bool(re.match(name, words[0])) + fnmatch.fnmatch(name, name) + bool(has_plugin())

    x = Vector([0])
    cached = gk.graphed(lambda: add(x, work("a"), stream), stream=stream)
    calls = len(until_replayed(cached, cached))
    (thread := threading.Thread(target=(done := threading.Event()).wait)).start()
    work("another")
    cached()
    done.set()
    thread.join()
    assert (x.read(), replays(cached)) == ([2 * calls + 2], 2)


def test_a_codec_after_the_collector_was_frozen():
    code = """
        import gc
        gc.freeze()
        from cuda.core import Device
        from kernels import Vector, add
        import cuda_graphkit as gk

        Device().set_current()
        stream, x = Device().create_stream(), Vector([0])
        step = gk.graphed(lambda: add(x, len("ab".encode("utf-16")), stream), stream=stream)
        for _ in range(5):
            step()
        print(x.read())
    """
    done = run_python(code=code)
    assert done.stdout.split() == ["[30.0]"] and "gc.freeze()" in done.stderr
