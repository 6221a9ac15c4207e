"""Checks one installed distribution against what its adapter needs. See .ci/versions."""

import importlib
import sys
from importlib import metadata

from cuda_graphkit.interop import versions
from cuda_graphkit.interop.versions import REQUIREMENTS

distribution = sys.argv[1]
module, required = next(each for each in REQUIREMENTS.items() if distribution in each[1].distributions)
importlib.import_module(module)
# CuPy's libraries cannot be imported without NVIDIA's, which come in other wheels.
problems = [name for name in versions.missing_names(required, imports=True) if "cupy_backends" not in name]
if isinstance(adapter := versions.load(required), versions.Unsupported):
    problems.append(adapter.objection.detail)
print(f"{distribution} {metadata.version(distribution)}: {', '.join(problems) or 'has all that we use'}")
sys.exit(bool(problems))
