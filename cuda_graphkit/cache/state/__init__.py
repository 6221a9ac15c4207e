"""Reads the Python objects and arrays that a call can reach, into a snapshot."""
