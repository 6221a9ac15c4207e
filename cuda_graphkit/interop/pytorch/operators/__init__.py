"""Records the memory that each operator in a capture touches. See interop/operators.py."""
