"""One capture, from the warm-up that prepares it to the entry that it produces."""
