"""Owns what cached graphs use, and gives it back when that is safe."""
