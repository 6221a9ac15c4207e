"""Replays calls whose results need gradients. interop/autograd.py explains how."""
