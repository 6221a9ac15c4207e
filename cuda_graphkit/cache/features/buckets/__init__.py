"""Pads arguments to a few sizes, so that a few graphs serve many shapes."""
