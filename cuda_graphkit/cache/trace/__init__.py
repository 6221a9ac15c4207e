"""Runs a call under Python's hooks, to learn which code runs and what it changes."""
