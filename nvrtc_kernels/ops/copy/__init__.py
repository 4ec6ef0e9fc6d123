"""A strided copy, which other operators use as a step."""
