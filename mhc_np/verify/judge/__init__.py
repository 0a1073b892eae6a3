"""Holding what a port returned against what it should have."""
