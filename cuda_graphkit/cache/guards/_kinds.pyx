"""The kinds of guard, and the C layout of a guard. All of it is declared in _kinds.pxd."""
