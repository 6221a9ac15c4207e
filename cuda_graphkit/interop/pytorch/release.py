"""Flags for the ways in which the supported releases of PyTorch differ."""

from __future__ import annotations

import os

import torch

from cuda_graphkit.interop.versions import numbers_of

RELEASE = numbers_of(torch.__version__)[:2]

SNAPSHOT_OPTIONS = {"include_traces": False} if RELEASE >= (2, 11) else {}
# Earlier releases refuse to get or set a generator's state under capture.
CAPTURES_RNG_STATE = RELEASE >= (2, 10)
# Earlier releases put a generator in capture mode for all threads.
GENERATOR_STATE_IS_PER_CAPTURE = RELEASE >= (2, 12)
# Earlier releases must be given each generator before the capture begins.
GENERATORS_REGISTER_THEMSELVES = RELEASE >= (2, 14)
# Resetting a graph frees its capture stream's workspaces. From 2.15 they are kept only on request.
RESET_FREES_WORKSPACES = (2, 12) <= RELEASE < (2, 15) or (
    RELEASE >= (2, 15) and os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE", "0") != "0"
)
