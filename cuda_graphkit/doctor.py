"""`cuda-graphkit doctor`: what this machine offers, and how to get the rest."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

from cuda_graphkit import __version__
from cuda_graphkit._cupti.library import release
from cuda_graphkit._driver.api import load, too_old, version_text
from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.graph._ids import id_source
from cuda_graphkit.interop.versions import REQUIREMENTS, problem_with_version, remedy_for

NEWER_FEATURES = (
    ("graph of a bare node", 13010),
    ("conditional bodies", 13020),
    ("device_node_update_supported", 13030),
)


def installed_libraries() -> dict[str, str]:
    """Return each installed library's version by the name of its module, without importing it."""
    found = {}
    for module, required in REQUIREMENTS.items():
        for distribution in required.distributions:
            with suppress(metadata.PackageNotFoundError):
                found[module] = metadata.version(distribution)
    return found


def _libraries() -> Iterator[tuple[str, str]]:
    installed = installed_libraries()
    for module, required in REQUIREMENTS.items():
        if (version := installed.get(module)) is None:
            yield from [(required.title, "not installed")] if required.oldest else ()
        elif problem_with_version(required, version):
            yield (
                required.title,
                f"{version}, not supported, so its calls run eagerly. {remedy_for(required)}.",
            )
        else:
            yield required.title, f"{version}, supported"


def _cupti() -> str:
    try:
        return "from CUPTI {}.{}".format(*divmod(release(), 100))
    except UnavailableError as error:
        return f"missing. {error}"


def _nvrtc() -> str:
    from cuda_graphkit.cache.features.fusion.compiler import nvrtc_version

    found = nvrtc_version()
    return f"missing. {found}." if isinstance(found, str) else "from NVRTC {}.{}".format(*found)


def examine() -> tuple[list[tuple[str, str]], bool]:
    """Return the findings, and whether graphs can be captured and identified."""
    findings = [("cuda_graphkit", __version__), ("cuda-bindings", metadata.version("cuda-bindings"))]
    healthy, topic = True, "driver"
    try:
        version = load()
        findings.append((topic, f"CUDA {version_text(version)}"))
        for feature, needed in NEWER_FEATURES:
            findings.append(
                (feature, "yes" if version >= needed else f"missing. {too_old('It', needed, version)}")
            )
        topic = "IDs"
        findings.append((topic, f"from {'the driver' if id_source() == 'driver' else 'CUPTI'}"))
    except UnavailableError as error:
        findings.append((topic, f"missing. {error}"))
        healthy = False
    findings += [("profiles and repros", _cupti()), ("fusion", _nvrtc()), *_libraries()]
    findings.append(("SVG pictures", "yes" if shutil.which("dot") else "missing. Install graphviz."))
    return findings, healthy
