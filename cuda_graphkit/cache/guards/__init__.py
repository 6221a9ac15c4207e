"""Compiles a snapshot to guards, and checks them before a replay."""
