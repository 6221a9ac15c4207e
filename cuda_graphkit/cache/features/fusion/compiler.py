"""Compiles kernels with NVRTC in other threads, keeps them on disk, and loads them."""

from __future__ import annotations

import functools
import hashlib
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from cuda_graphkit._driver import calls
from cuda_graphkit._files import write_atomically
from cuda_graphkit.cache.features.fusion.source import Kernel
from cuda_graphkit.cache.reasons import first_line

MOST_THREADS = 8
DIGEST_SIZE = 32
# Without contraction, a formula has the same bits in every kernel, so one comparison holds for all.
OPTIONS = ("--fmad=false", "--std=c++17")

# By source and architecture. A failure is kept as its text, since an exception would keep its frames alive.
_images: dict[tuple[str, str], Future[bytes | str]] = {}
_functions: dict[tuple[str, int], Any] = {}  # by source and context. Graphs use them, so none is unloaded.


class CompileError(Exception):
    """NVRTC has refused a source."""


def _nvrtc(name: str, *args: object) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, name)(*args)
    if status:
        raise CompileError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def nvrtc_version() -> tuple[int, ...] | str:
    """Return NVRTC's version, or why it cannot be loaded."""
    try:
        return tuple(_nvrtc("nvrtcVersion"))
    except Exception as error:  # Each release of cuda-bindings has its own class for a missing library.
        return f"NVRTC did not load ({first_line(error)[:120]}). Install nvidia-cuda-nvrtc"


def compile_source(source: str, architecture: str) -> bytes:
    program = _nvrtc("nvrtcCreateProgram", source.encode(), b"fused.cu", 0, [], [])
    try:
        options = [each.encode() for each in (*OPTIONS, f"--gpu-architecture={architecture}")]
        try:
            _nvrtc("nvrtcCompileProgram", program, len(options), options)
        except CompileError as error:
            _nvrtc("nvrtcGetProgramLog", program, log := bytearray(_nvrtc("nvrtcGetProgramLogSize", program)))
            raise CompileError(f"{error}: {log.decode(errors='replace').strip(chr(0))}") from None
        _nvrtc("nvrtcGetCUBIN", program, image := bytearray(_nvrtc("nvrtcGetCUBINSize", program)))
        return bytes(image)
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def _file_for(source: str, architecture: str) -> Path:
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    key = hashlib.sha256(repr((source, architecture, OPTIONS, nvrtc_version())).encode()).hexdigest()
    return Path(folder, "cuda_graphkit", "kernels", key)


def _read(file: Path) -> bytes | None:
    """Return the image in a file that is whole. A file begins with the digest of the rest."""
    with suppress(OSError):
        data = file.read_bytes()
        if hashlib.sha256(data[DIGEST_SIZE:]).digest() == data[:DIGEST_SIZE]:
            return data[DIGEST_SIZE:]
    return None


def _compile_and_keep(source: str, architecture: str, file: Path) -> bytes | str:
    try:
        image = compile_source(source, architecture)
    except CompileError as error:
        return str(error)
    with suppress(OSError):  # Without a writable folder, each process compiles for itself.
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, hashlib.sha256(image).digest() + image, durable=False)
    return image


class Compiler:
    """Provides kernels for the current `context`."""

    def __init__(self, context: int) -> None:
        self._context, self.architecture = context, calls.current_architecture()

    def request(self, kernels: Iterable[Kernel]) -> list[Future[bytes | str]]:
        """Begin to compile the kernels that are not on disk. Return the compilations that have not ended."""
        keys = dict.fromkeys((each.source, self.architecture) for each in kernels)
        threads = ThreadPoolExecutor(MOST_THREADS, "cuda_graphkit compiler")
        for key in (each for each in keys if each not in _images):
            if (image := _read(file := _file_for(*key))) is None:
                _images[key] = threads.submit(_compile_and_keep, *key, file)
            else:
                _images[key] = Future()
                _images[key].set_result(image)
        threads.shutdown(wait=False)
        return [_images[key] for key in keys if not _images[key].done()]

    def function_of(self, kernel: Kernel) -> Any:
        """Return the CUfunction of a kernel whose compilation has ended. Raises CompileError or CudaError."""
        if (key := (kernel.source, self._context)) not in _functions:
            if isinstance(image := _images[kernel.source, self.architecture].result(), str):
                raise CompileError(image)
            module = calls.call("cuModuleLoadData", image)
            _functions[key] = calls.call("cuModuleGetFunction", module, kernel.name.encode())
        return _functions[key]


def forget_compilations() -> None:
    """A forked child has none of the threads that were to finish them."""
    _images.clear()


os.register_at_fork(after_in_child=forget_compilations)
