"""Puts a call's arguments in the form that the options ask for, before the cache sees them."""
