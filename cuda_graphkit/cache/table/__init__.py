"""The state of each key: its entries, its generation and its history."""
