"""One capture, from the warm-up that allows it to the variant that it leaves."""
