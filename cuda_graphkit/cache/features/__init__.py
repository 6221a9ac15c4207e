"""Optional features, each of which a reader of the core can ignore."""
