# Only Cython code calls into this module.
