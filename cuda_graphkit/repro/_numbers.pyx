# cython: boundscheck=False, wraparound=False
"""Compares tensors and looks for NaNs in raw memory, since a rerun has no array library."""

from libc.math cimport INFINITY, NAN, fabs, isinf, isnan, ldexp
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

cdef struct Float:
    int exponent_bits, mantissa_bits, bias
    char specials  # "i" as in IEEE 754, "f" finite with one NaN, "u" with the NaN in place of minus zero

cdef dict FLOATS = {
    "float64": (11, 52, 1023, b"i"),
    "float32": (8, 23, 127, b"i"),
    "float16": (5, 10, 15, b"i"),
    "bfloat16": (8, 7, 127, b"i"),
    "float8_e5m2": (5, 2, 15, b"i"),
    "float8_e4m3fn": (4, 3, 7, b"f"),
    "float8_e4m3fnuz": (4, 3, 8, b"u"),
    "float8_e5m2fnuz": (5, 2, 16, b"u"),
}
cdef dict COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

cdef enum:
    MOST_AXES = 65
    OLD_NAN = 0x7FFD


cdef double decode(const unsigned char* data, size_t size, Float* kind) noexcept:
    cdef uint64_t bits = 0, top = (1ULL << kind.exponent_bits) - 1, full = (1ULL << kind.mantissa_bits) - 1
    memcpy(&bits, data, size)
    cdef uint64_t mantissa = bits & full, exponent = bits >> kind.mantissa_bits & top
    cdef double sign = -1 if bits >> (8 * size - 1) else 1
    if kind.specials == c"i" and exponent == top:
        return NAN if mantissa else sign * INFINITY
    if (kind.specials == c"f" and bits & 0x7F == 0x7F) or (kind.specials == c"u" and bits == 0x80):
        return NAN
    if exponent:
        mantissa += full + 1
    return sign * ldexp(<double>mantissa, max(<int>exponent, 1) - kind.bias - kind.mantissa_bits)


def differences(
    const unsigned char[::1] expected, const unsigned char[::1] found, tensor, double rtol, double atol
):
    """Compare two copies of a tensor's span. With no tolerance, or for integers, compare bit for bit.

    Return how many elements differ, and the first one's index with its two values.
    """
    cdef int64_t shape[MOST_AXES]
    cdef int64_t strides[MOST_AXES]
    cdef int64_t index[MOST_AXES]
    cdef Float kind = Float(0, 0, 0, 0)
    cdef double a = 0, b = 0
    cdef size_t size = tensor.itemsize, count = 0
    cdef int axis, axes
    first, end = tensor.span()
    if not end - first == len(expected) == len(found):
        raise ValueError("The contents do not cover the tensor.")
    if end == first or memcmp(&expected[0], &found[0], len(found)) == 0:
        return 0, None
    dtype, layout = tensor.dtype, list(zip(tensor.shape, tensor.strides))
    if dtype in COMPLEX_PARTS:
        dtype, size = COMPLEX_PARTS[dtype], size // 2
        layout.append((2, size))
    if dtype in FLOATS:
        kind = Float(FLOATS[dtype][0], FLOATS[dtype][1], FLOATS[dtype][2], ord(FLOATS[dtype][3]))
    axes = len(layout)
    for axis in range(axes):
        strides[axis], index[axis] = layout[axis][1], 0
        shape[axis] = layout[axis][0] if strides[axis] else 1

    cdef int64_t at = tensor.address - first
    example = None
    while True:
        if memcmp(&expected[at], &found[at], size):
            if kind.specials:
                a, b = decode(&expected[at], size, &kind), decode(&found[at], size, &kind)
            if not (kind.specials and (rtol or atol) and is_close(a, b, rtol, atol)):
                count += 1
                if example is None:
                    values = (a, b) if kind.specials else (
                        as_integer(&expected[at], size, dtype), as_integer(&found[at], size, dtype)
                    )
                    example = tuple([index[axis] for axis in range(len(tensor.shape))]), *values
        for axis in reversed(range(axes)):
            index[axis] += 1
            at += strides[axis]
            if index[axis] < shape[axis]:
                break
            at -= index[axis] * strides[axis]
            index[axis] = 0
        else:
            return count, example


cdef object as_integer(const unsigned char* data, size_t size, str dtype):
    return int.from_bytes(data[:size], "little", signed=dtype.startswith("int"))


cdef inline bint is_close(double expected, double found, double rtol, double atol) noexcept:
    if isnan(expected) or isinf(expected):
        return expected == found or (isnan(expected) and isnan(found))
    return fabs(expected - found) <= atol + rtol * fabs(expected)


cdef inline bint is_nan16(uint16_t bits) noexcept:
    """The NaNs that arithmetic and conversions make: 16-bit ones, and the upper halves of 32-bit ones."""
    return bits == 0x7FFF or bits == OLD_NAN or bits & 0x7FFF == 0x7FC0 or bits & 0x7FFF == 0x7E00


cdef inline bint is_nan(uint32_t word, bint has_halves) noexcept:
    return is_nan16(word >> 16) or word & 0x7FFFFFFF == 0x7FF80000 or (has_halves and is_nan16(word & 0xFFFF))


def mark_old_nans(unsigned char[::1] memory):
    """Give NaNs another payload, so that making one in the same place again changes the bytes."""
    cdef uint16_t* halves = <uint16_t*>&memory[0]
    cdef bint marked = False
    for at in range(1, len(memory) // 2, 2):
        if halves[at] == 0x7FFF or halves[at] & 0x7FFF == 0x7FC0:
            halves[at], marked = OLD_NAN, True
    return marked


def has_new_nan(const unsigned char[::1] before, const unsigned char[::1] after, bint has_halves):
    cdef const uint32_t* old = <const uint32_t*>&before[0]
    cdef const uint32_t* new = <const uint32_t*>&after[0]
    cdef Py_ssize_t at
    for at in range(min(len(before), len(after)) // 4):
        if old[at] != new[at] and is_nan(new[at], has_halves):
            return True
    return False
