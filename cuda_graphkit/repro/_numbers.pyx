# cython: boundscheck=False, wraparound=False
"""Compares tensors, and looks for NaNs and pointers in raw memory, since a rerun has no array library."""

cimport cython
from libc cimport math
from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset

cdef struct Float:
    int exponent_bits, mantissa_bits, bias
    # "i" as in IEEE 754, "f" finite with one NaN, "u" with the NaN in place of minus zero, "s" an exponent
    char specials

cdef dict FLOATS = {
    "float64": (11, 52, 1023, b"i"),
    "float32": (8, 23, 127, b"i"),
    "float16": (5, 10, 15, b"i"),
    "bfloat16": (8, 7, 127, b"i"),
    "float8_e5m2": (5, 2, 15, b"i"),
    "float8_e4m3fn": (4, 3, 7, b"f"),
    "float8_e4m3fnuz": (4, 3, 8, b"u"),
    "float8_e5m2fnuz": (5, 2, 16, b"u"),
    "float8_e8m0fnu": (8, 0, 127, b"s"),
}
cdef dict COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}

cdef enum:
    MOST_AXES = 65
    A_NAN = 1
    AN_INF = 2
    A_MINUS_INF = 4
    A_LARGE = 8  # finite, and of 2 or more in magnitude
    MARK = 2  # a bit of a NaN's payload, in its upper 16 bits
    NEIGHBOURS = 64  # on each side
    ENOUGH_NEIGHBOURS = 32

# The bits of what the scans below return and take.
NAN, INF, MINUS_INF, LARGE = A_NAN, AN_INF, A_MINUS_INF, A_LARGE


cdef double decode(const unsigned char* data, size_t size, Float* kind) noexcept:
    cdef uint64_t bits = 0, top = (1ULL << kind.exponent_bits) - 1, full = (1ULL << kind.mantissa_bits) - 1
    memcpy(&bits, data, size)
    cdef uint64_t mantissa = bits & full, exponent = bits >> kind.mantissa_bits & top
    cdef double sign = -1 if bits >> (8 * size - 1) else 1
    if kind.specials == c"s":
        return math.NAN if exponent == top else math.ldexp(1, <int>exponent - kind.bias)
    if kind.specials == c"i" and exponent == top:
        return math.NAN if mantissa else sign * math.INFINITY
    if (kind.specials == c"f" and bits & 0x7F == 0x7F) or (kind.specials == c"u" and bits == 0x80):
        return math.NAN
    if exponent:
        mantissa += full + 1
    return sign * math.ldexp(<double>mantissa, max(<int>exponent, 1) - kind.bias - kind.mantissa_bits)


@cython.final
@cython.internal
cdef class Walk:
    """Steps through a tensor's numbers. `at` is the offset of the current one in the tensor's span."""
    cdef int64_t shape[MOST_AXES]
    cdef int64_t strides[MOST_AXES]
    cdef int64_t index[MOST_AXES]
    cdef int64_t at
    cdef int axes
    cdef size_t size
    cdef Float kind  # all zero unless the numbers are floating-point

    def __cinit__(self, tensor, *lengths):
        first, end = tensor.span()
        if any(length != end - first for length in lengths):
            raise ValueError("The contents do not cover the tensor.")
        dtype, layout = tensor.dtype, list(zip(tensor.shape, tensor.strides))
        self.at, self.size = tensor.address - first, tensor.itemsize
        if dtype in COMPLEX_PARTS:
            dtype, self.size = COMPLEX_PARTS[dtype], self.size // 2
            layout.append((2, self.size))
        if dtype in FLOATS:
            self.kind = Float(FLOATS[dtype][0], FLOATS[dtype][1], FLOATS[dtype][2], ord(FLOATS[dtype][3]))
        self.axes = len(layout)
        for axis, (size, stride) in enumerate(layout):
            self.shape[axis], self.strides[axis] = size if stride else 1, stride

    cdef bint advance(self) noexcept:
        cdef int axis
        for axis in reversed(range(self.axes)):
            self.index[axis] += 1
            self.at += self.strides[axis]
            if self.index[axis] < self.shape[axis]:
                return True
            self.at -= self.index[axis] * self.strides[axis]
            self.index[axis] = 0
        return False

    cdef double number(self, const unsigned char* span) noexcept:
        return decode(span + self.at, self.size, &self.kind)

    cdef object value(self, const unsigned char* span, str dtype):
        if self.kind.specials:
            return self.number(span)
        return int.from_bytes(span[self.at:self.at + self.size], "little", signed=dtype.startswith("int"))


def differences(
    const unsigned char[::1] expected, const unsigned char[::1] found, tensor, double rtol, double atol
):
    """Compare two copies of a tensor's span. With no tolerance, or for integers, compare bit for bit.

    Return how many elements differ, and the first one's index with its two values.
    """
    cdef Walk walk = Walk(tensor, len(expected), len(found))
    cdef const unsigned char* old = &expected[0]
    cdef const unsigned char* new = &found[0]
    cdef bint is_exact = not (walk.kind.specials and (rtol or atol))
    cdef size_t count = 0
    example = None
    if memcmp(old, new, len(found)) == 0:
        return 0, None
    while True:
        if memcmp(old + walk.at, new + walk.at, walk.size) and (
            is_exact or not is_close(walk.number(old), walk.number(new), rtol, atol)
        ):
            count += 1
            if example is None:
                index = tuple([walk.index[axis] for axis in range(len(tensor.shape))])
                example = index, walk.value(old, tensor.dtype), walk.value(new, tensor.dtype)
        if not walk.advance():
            return count, example


cdef inline bint is_close(double expected, double found, double rtol, double atol) noexcept:
    if not math.isfinite(expected):
        return expected == found or (math.isnan(expected) and math.isnan(found))
    return math.fabs(expected - found) <= atol + rtol * math.fabs(expected)


def scan_tensor(const unsigned char[::1] before, unsigned char[::1] after, tensor, int repair):
    """Say whether a tensor's span holds a NaN, or an infinity that `before` lacks, if that is given.

    Numbers of the kinds in `repair` are replaced by 1.
    """
    cdef Walk walk = Walk(tensor, len(after), len(after if before is None else before))
    cdef uint64_t one = <uint64_t>walk.kind.bias << walk.kind.mantissa_bits
    cdef int kind, kinds = 0
    cdef double number
    cdef unsigned char top
    while walk.kind.specials and after.shape[0]:
        top = after[walk.at + walk.size - 1]
        if repair & A_LARGE or top & 0x7C == 0x7C or top == 0x80:  # decoding is slow
            number = walk.number(&after[0])
            if math.isfinite(number):
                kind = repair & A_LARGE if math.fabs(number) >= 2 else 0
            else:
                kind = A_NAN if math.isnan(number) else AN_INF if number > 0 else A_MINUS_INF
            if before is None or walk.number(&before[0]) != number:
                kinds |= kind
            if kind & repair:
                memcpy(&after[walk.at], &one, walk.size)
        if not walk.advance():
            break
    return kinds


# Memory of unknown type is read as 16-bit halves. A NaN or an infinity of any wider format shows in its upper
# half, but the same bits also occur in mantissas and integers.

cdef inline int kind_of(uint16_t half) noexcept:
    """What a half stands for, if it is the top of a number as GPUs and libraries write them."""
    cdef uint16_t bits = half & 0x7FFF
    if bits < 0x7C00:
        return 0
    if half | MARK == 0x7FFF or bits | MARK in (0x7FC2, 0x7E02, 0x7FFA):
        return A_NAN
    if bits in (0x7F80, 0x7C00, 0x7FF0):
        return AN_INF if half == bits else A_MINUS_INF
    return 0


cdef inline bint is_small_integer(const uint16_t* word) noexcept:
    return (word[0] != 0 or word[1] != 0) and (word[1] < 0x400 or word[1] == 0xFFFF)


cdef inline bint is_in_integer(const uint16_t* halves, Py_ssize_t at) noexcept:
    """Whether the 32- or 64-bit word around a half looks like an index or a pointer."""
    return is_small_integer(halves + (at & ~1)) or is_small_integer(halves + (at | 3) - 1)


cdef struct Neighbours:
    bint are_integers, are_tops, are_mantissas


cdef Neighbours neighbours_of(
    const uint16_t* old, const uint16_t* new, Py_ssize_t count, Py_ssize_t at
) noexcept:
    """Judge the halves in the same place of the nearby 64-bit words, or of those that differ from `old`.

    The tops of an array's numbers share a few exponents, while the bits of mantissas are spread evenly.
    """
    cdef int[40] exponents
    cdef int index, samples = 0, integers = 0, huge = 0, window = 0, fullest = 0
    cdef Py_ssize_t other = at - 4 * min(<Py_ssize_t>NEIGHBOURS, at // 4) - 4
    memset(exponents, 0, sizeof(exponents))
    while other + 4 < min(count, at + 4 * NEIGHBOURS):
        other += 4
        if old != NULL and memcmp(old + (other & ~3), new + (other & ~3), 8) == 0:
            continue
        if kind_of(new[other | 1]) == 0:
            integers += is_in_integer(new, other)
        if new[other] and not kind_of(new[other]):
            samples += 1
            exponents[new[other] >> 10 & 31] += 1
            # As float16 these would be odd NaNs. Masks use 0xFF7F, the lowest bfloat16.
            huge += new[other] & 0x7C00 == 0x7C00 and new[other] & 0x7FFF != 0x7F7F
    for index in range(32):
        window += exponents[index] - (exponents[index - 8] if index >= 8 else 0)
        fullest = max(fullest, window)
    return Neighbours(
        2 * integers > samples,
        samples >= ENOUGH_NEIGHBOURS and 3 * fullest >= 2 * samples and not huge,
        samples >= ENOUGH_NEIGHBOURS and 2 * fullest < samples,
    )


cdef int sure_kind(const uint16_t* old, const uint16_t* new, Py_ssize_t count, Py_ssize_t at) noexcept:
    """The kind of a half for which `kind_of` is not zero, or zero unless it surely tops a number."""
    cdef uint16_t half = new[at], bits = half & 0x7FFF & ~MARK, below = new[at - 1] if at & 1 else 1
    cdef uint32_t low_word = (<const uint32_t*>new)[at // 4 * 2]
    cdef Neighbours near = neighbours_of(old, new, count, at)
    cdef bint is_whole
    if bits in (0x7FF8, 0x7FF0):
        is_whole = at & 3 == 3 and not below and not low_word
    elif bits == 0x7FFD and below == 0xFFFF:
        is_whole = at & 3 == 1 or low_word != 0xFFFFFFFFU  # that is the largest int64
    else:
        is_whole = (bits in (0x7FC0, 0x7F80) and not below) or new[at ^ 1] | MARK == half | MARK
    if is_whole:
        return 0 if near.are_integers or (at & 3 != 3 and near.are_mantissas) else kind_of(half)
    # No GPU makes a lone 0x7E00, which is also the largest FP8 number beside a zero.
    is_lone_half = bits not in (0x7FF8, 0x7FF0, 0x7E00) and near.are_tops and not near.are_integers
    return kind_of(half) if is_lone_half else 0


def new_non_finite(const unsigned char[::1] before, const unsigned char[::1] after):
    """Say whether `after` has a NaN, or a positive infinity, where `before` has none."""
    cdef const uint16_t* old = <const uint16_t*>&before[0]
    cdef const uint16_t* new = <const uint16_t*>&after[0]
    cdef Py_ssize_t at, count = min(len(before), len(after)) // 8 * 4
    cdef int kinds = 0
    for at in range(count):
        if old[at] != new[at] and kind_of(new[at]) & (A_NAN | AN_INF) & ~kinds:
            kinds |= sure_kind(old, new, count, at)
    return kinds


def mark_nans(unsigned char[::1] memory):
    """Give NaNs another payload, so that making one in the same place again changes the bytes."""
    cdef uint16_t* halves = <uint16_t*>&memory[0]
    cdef Py_ssize_t at, count = len(memory) // 8 * 4
    cdef bint changed = False
    for at in range(count):
        if kind_of(halves[at]) == A_NAN and sure_kind(NULL, halves, count, at):
            halves[at], changed = halves[at] ^ MARK, True
    return changed


def make_finite(unsigned char[::1] memory, int kinds):
    """Turn all that may be of these kinds into numbers below 2. A mantissa may be changed a little too."""
    cdef uint16_t* halves = <uint16_t*>&memory[0]
    cdef Py_ssize_t at, count = len(memory) // 8 * 4
    cdef bint changed = False
    for at in range(count):
        if kind_of(halves[at]) & kinds and not neighbours_of(NULL, halves, count, at).are_integers:
            halves[at], changed = halves[at] & 0xBFFF, True
    return changed


def words_near(const unsigned char[::1] memory, anchors):
    """The aligned 64-bit words that lie within about 64 GiB of one of the addresses `anchors`."""
    cdef const uint64_t* words = <const uint64_t*>&memory[0]
    cdef bint[4096] is_near
    cdef Py_ssize_t at
    cdef set found = set()
    memset(is_near, 0, sizeof(is_near))
    for at in {(anchor >> 36) + step for anchor in anchors for step in (-1, 0, 1)}:
        is_near[at & 4095] = True
    for at in range(len(memory) // 8):
        if words[at] >> 32 and not words[at] >> 48 and is_near[words[at] >> 36]:
            found.add(words[at])
    return found
