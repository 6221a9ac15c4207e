"""Carries gradients across a replay. interop/autograd.py has the idea."""
