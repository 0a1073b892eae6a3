"""Dumps of a port's tensors, and test vectors for it.

A *dump* holds the inputs and outputs of one call that a port has made. *Vectors* are the cases,
written out for a port in another language. A *recording* is one call of either, opened for reading.

Read the files in this order:

- `manifest`: what a folder holds, and the settings for verifying it.
- `names`, `shapes`, then `recording`: from stored tensors to observations.
- `scan`: judging a recording, a chunk of tokens at a time.
- `vectors`, then `saved_failures`: writing the cases, or the calls that failed.
"""
