"""The state of the processor that bears on arithmetic on the host."""

cdef extern from *:
    """
    #include <fenv.h>

    static unsigned long gk_float_mode(void) {
    #if defined(__x86_64__)
        return __builtin_ia32_stmxcsr() >> 6; /* the bits below record past exceptions */
    #elif defined(__aarch64__)
        unsigned long control;
        __asm__ volatile("mrs %0, fpcr" : "=r"(control));
        return control;
    #else
        return fegetround();
    #endif
    }
    """
    unsigned long gk_float_mode()


def float_mode():
    """The calling thread's rounding, and whether it flushes denormal numbers to zero."""
    return gk_float_mode()
