"""Tiles on a GPU, where each thread holds its own."""
