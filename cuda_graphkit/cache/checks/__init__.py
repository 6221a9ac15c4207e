"""What a call could have read, and what it changed: keys, guards, effects, and rules per type and code."""
