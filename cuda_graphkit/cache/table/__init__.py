"""The state of each key: its variants, its generation and its history."""
