"""Which memory each of a capture's operators touches. See interop/operators.py."""
