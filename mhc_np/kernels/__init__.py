"""Compiled backends. Nothing here is imported until it is used, except `threads`."""
