"""The scheduling primitives. Each checks, then returns a new program."""
