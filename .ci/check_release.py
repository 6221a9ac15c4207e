"""Checks one installed distribution against what its adapter needs. See .ci/versions."""

import importlib
import sys
from importlib import metadata

from cuda_graphkit.interop import releases
from cuda_graphkit.interop.needs import NEEDS

distribution = sys.argv[1]
module, needs = next(each for each in NEEDS.items() if distribution in each[1].distributions)
importlib.import_module(module)
# CuPy's libraries cannot be imported without NVIDIA's, which come in other wheels.
problems = [name for name in releases.missing_names(needs, imports=True) if "cupy_backends" not in name]
if isinstance(adapter := releases.load(needs), releases.Unsupported):
    problems.append(adapter.objection.detail)
print(f"{distribution} {metadata.version(distribution)}: {', '.join(problems) or 'has all that we use'}")
sys.exit(bool(problems))
