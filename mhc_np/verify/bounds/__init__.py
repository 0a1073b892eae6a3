"""Arithmetic in float64 that knows how far an honest port may be from each value."""
