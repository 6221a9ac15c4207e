"""The standard library's tables and classes, its compiled registries, and imports, changed between calls."""

import builtins
import codecs
import copy
import copyreg
import csv
import fractions
import gc
import html
import html.entities
import importlib
import importlib.util
import io
import json
import logging
import mimetypes
import pickle
import pprint
import statistics
import string
import sys
import tempfile
import textwrap
import types
import urllib.parse
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from changes import Cases, Plain, assert_replays_on_both_sides, changing
from support import against_eager

state, unseen = Cases(), Cases()  # no guard can read the second kind


def five_if_it_fails(function, error):
    def read():
        try:
            function()
        except error:
            return 5
        return 1

    return read


class Undo:
    """Setting its attribute back, as a patch does in the end, calls a function."""

    def __init__(self, patch, undo):
        vars(self).update(undo=undo, is_due=False)
        patch.setattr(self, "is_due", True)

    def __setattr__(self, name, is_due):
        is_due or self.undo()


def registering_a_codec(patch):
    def search(name):
        return codecs.lookup("utf-16") if name == "a_codec" else None

    Undo(patch, partial(codecs.unregister, search))
    return partial(codecs.register, search)


def writing_a_module(patch, name):
    folder = tempfile.TemporaryDirectory()
    patch.syspath_prepend(folder.name)
    package = Path(folder.name, "a_package")
    package.mkdir()

    def forget():
        folder.cleanup()
        for each in [each for each in sys.modules if each.startswith(("a_plugin", "a_package"))]:
            del sys.modules[each]

    def write(text=""):
        Path(folder.name, f"{name}.py").write_text(text)
        importlib.invalidate_caches()

    Undo(patch, forget)
    return write


@state
def table_behind_an_object_of_a_module(patch):
    patch.setattr(mimetypes, "_db", mimetypes.MimeTypes())
    return lambda: len(mimetypes.guess_type("a.zzq")[0] or "x"), partial(mimetypes.add_type, "a/b", ".zzq")


@state
def table_that_one_module_has_from_another(patch):
    value = Plain()
    read = lambda: 1 + (copy.copy(value) is value)  # noqa: E731
    return read, partial(patch.setitem, copyreg.dispatch_table, Plain, lambda _: "itself")


@state
def table_of_a_submodule(patch):
    return lambda: len(html.unescape("&zzq;")), partial(patch.setitem, html.entities.html5, "zzq;", "z")


@state
def list_of_a_module(patch):
    patch.setattr(urllib.parse, "uses_params", list(urllib.parse.uses_params))
    read = lambda: len(urllib.parse.urlparse("zzq://a/b;c").path)  # noqa: E731
    return read, partial(urllib.parse.uses_params.append, "zzq")


@state
def table_of_a_module_that_is_held(patch):
    holder = types.SimpleNamespace(library=html.entities)
    return lambda: len(holder.library.html5), partial(patch.setitem, html.entities.html5, "zzq;", "z")


@state
def table_under_a_name_in_a_variable(patch):
    name = "".join(["html", "5"])
    return lambda: len(getattr(html.entities, name)), partial(patch.setitem, html.entities.html5, "zzq;", "z")


@state
def table_under_a_computed_name(patch):
    read = lambda: len(getattr(html.entities, f"html{5}"))  # noqa: E731
    return read, partial(patch.setitem, html.entities.html5, "zzq;", "z")


@state
def function_of_a_library_under_a_computed_name(patch):
    return lambda: getattr(np, f"log{2}")(2), partial(patch.setattr, np, "log2", lambda _: 5)


@state
def new_attribute_of_a_library_under_a_computed_name(patch):
    return lambda: getattr(np, f"gain{2}", 1), partial(patch.setattr, np, "gain2", 5, raising=False)


@state
def attribute_that_a_logger_was_given(patch):
    patch.setattr(logger := logging.getLogger("a_plugin"), "gain", 1, raising=False)
    return lambda: logger.gain, partial(setattr, logger, "gain", 5)


@state
def table_of_all_loggers(patch):
    manager = logging.Manager(logging.root)
    return lambda: 1 + len(manager.loggerDict), partial(manager.getLogger, "a_plugin")


@state
def names_of_logging_levels(patch):
    return lambda: len(logging.getLevelName(17)), partial(patch.setitem, logging._levelToName, 17, "A")


@state
def level_at_which_logging_is_disabled(patch):
    manager = logging.root.manager
    return lambda: 1 + manager.disable, partial(patch.setattr, manager, "disable", 5)


@state
def function_that_standard_code_calls(patch):
    return lambda: len(textwrap.fill("a b")), partial(patch.setattr, textwrap, "TextWrapper", Doubling)


class Doubling(textwrap.TextWrapper):
    """A replacement for its base."""

    def fill(self, text):
        return text * 2


@state
def builtin_that_standard_code_calls(patch):
    def replacement(values, usual=sorted, **options):
        return [5] if values is data else usual(values, **options)

    data = [1, 2, 9]
    return lambda: statistics.median(data), partial(patch.setattr, builtins, "sorted", replacement)


@state
def default_of_a_standard_function(patch):
    read = lambda: len(json.dumps([1, 2]))  # noqa: E731
    return read, partial(patch.setitem, json.dumps.__kwdefaults__, "indent", 4)


@state
def attribute_of_a_standard_class(patch):
    return lambda: len(json.dumps([1, 2])), partial(patch.setattr, json.JSONEncoder, "item_separator", ",")


@state
def method_of_a_standard_class(patch):
    text = string.Template("$a")
    read = lambda: len(text.substitute(a=1))  # noqa: E731
    return read, partial(patch.setattr, string.Template, "substitute", lambda self, a: "abc")


@state
def method_that_a_standard_class_gains(patch):
    path = Path("a")
    return lambda: 1 + hasattr(path, "ls"), partial(patch.setattr, Path, "ls", list, raising=False)


@state
def operator_of_a_standard_class(patch):
    one = fractions.Fraction(1)
    return lambda: int(one + one), partial(patch.setattr, fractions.Fraction, "__add__", lambda *_: 5)


@state
def table_of_a_standard_class(patch):
    printer, value = pprint.PrettyPrinter(width=1), [1, 2]
    read = lambda: len(printer.pformat(value))  # noqa: E731
    return read, partial(patch.setitem, pprint.PrettyPrinter._dispatch, list.__repr__, lambda *_: None)


@state
def codec_for_a_method(patch):
    return five_if_it_fails(lambda: "a".encode("a_codec"), LookupError), registering_a_codec(patch)


@state
def codec_for_a_constructor(patch):
    return five_if_it_fails(lambda: bytes("a", "a_codec"), LookupError), registering_a_codec(patch)


@state
def codec_that_goes_away(patch):
    def search(name):
        return codecs.lookup("utf-8") if name == "a_codec" else None

    codecs.register(search)
    return five_if_it_fails(lambda: codecs.lookup("a_codec"), LookupError), partial(codecs.unregister, search)


@state
def handler_of_encoding_errors(patch):
    codecs.register_error("a_handler", codecs.ignore_errors)
    read = lambda: len("a\u1234".encode("ascii", "a_handler"))  # noqa: E731
    return read, partial(codecs.register_error, "a_handler", codecs.backslashreplace_errors)


@state
def reducer_that_pickle_uses(patch):
    read = lambda: len(pickle.dumps(1j))  # noqa: E731
    return read, partial(patch.setitem, copyreg.dispatch_table, complex, lambda _: (int, ()))


@state
def file_that_lets_an_import_succeed(patch):
    def load():
        import a_plugin  # noqa: F401

    return five_if_it_fails(load, ImportError), writing_a_module(patch, "a_plugin")


@state
def file_that_lets_importlib_succeed(patch):
    load = lambda: importlib.import_module("a_plugin")  # noqa: E731
    return five_if_it_fails(load, ImportError), writing_a_module(patch, "a_plugin")


@state
def file_that_joins_a_package(patch):
    def load():
        from a_package import plugin  # noqa: F401

    return five_if_it_fails(load, ImportError), writing_a_module(patch, "a_package/plugin")


@unseen
def import_that_fails_half_way(patch):
    def load():
        import a_plugin  # noqa: F401

    (write := writing_a_module(patch, "a_plugin"))("import a_plugin_that_is_missing")
    return five_if_it_fails(load, ImportError), write


@unseen
def search_for_a_module(patch):
    return lambda: 1 + (importlib.util.find_spec("a_plugin") is None), writing_a_module(patch, "a_plugin")


@unseen
def dialect_of_csv(patch):
    csv.register_dialect("a_dialect", delimiter=",")
    read = lambda: len(next(csv.reader(["a;b"], "a_dialect")))  # noqa: E731
    return read, partial(csv.register_dialect, "a_dialect", delimiter=";")


@unseen
def class_that_is_unpickled(patch):
    data = pickle.dumps(Plain())
    return lambda: pickle.loads(data).gain, partial(patch.setattr, Plain, "gain", 5)


@unseen
def class_that_an_unpickler_finds(patch):
    data = pickle.dumps(Plain())
    return lambda: pickle.Unpickler(io.BytesIO(data)).load().gain, partial(patch.setattr, Plain, "gain", 5)


@unseen
def whether_the_collector_runs(patch):
    Undo(patch, gc.enable)
    return lambda: 1 + gc.isenabled(), gc.disable


@pytest.mark.parametrize("name", state)
def test_a_change_is_noticed_and_the_call_replays_on_both_sides(stream, name):
    assert_replays_on_both_sides(state[name], stream)


@pytest.mark.parametrize("name", unseen)
def test_what_no_guard_can_read_runs_eagerly_and_says_so(stream, name):
    _, texts = against_eager(partial(changing, unseen[name], stream), stream=stream)
    assert "which a replay would not" in texts[0]
