"""Tiles on a CPU, where each entry is a SIMD vector."""
