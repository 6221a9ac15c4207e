"""`cuda-graphkit doctor`: what this machine offers, and how to get the rest."""

from __future__ import annotations

import shutil
from importlib import metadata

from cuda_graphkit import __version__
from cuda_graphkit._driver.api import load, too_old, version_text
from cuda_graphkit.errors import UnavailableError
from cuda_graphkit.graph._ids import id_source

NEWER_FEATURES = (
    ("graph of a bare node", 13010),
    ("conditional bodies", 13020),
    ("device_node_update_supported", 13030),
)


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
    findings.append(("SVG pictures", "yes" if shutil.which("dot") else "missing. Install graphviz."))
    return findings, healthy
