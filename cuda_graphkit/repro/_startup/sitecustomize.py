"""Starts recording before the program's first line, then runs the sitecustomize that this one hides."""

import importlib.machinery
import importlib.util
import os
import sys

sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
if (hidden := importlib.machinery.PathFinder.find_spec("sitecustomize")) and hidden.loader:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))

importlib.import_module("cuda_graphkit.repro.commands").record_this_process()
