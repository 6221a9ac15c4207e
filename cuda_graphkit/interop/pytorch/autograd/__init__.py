"""Carries gradients across a replay. interop/autograd.py explains how."""
