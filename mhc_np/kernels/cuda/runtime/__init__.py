"""Compiles and launches GPU kernels, and manages the arrays, streams and memory that they use.

Read in this order:

- `device_array`: the arrays that the backend works on.
- `compiler`: `Kernel`, and the way from its arguments to compiled code.
- `device`: `Device`, which takes a call's arguments and gives back its results. `elementwise` has
  the small kernels that it needs.
- `gpu` and `simulator`: the two kinds of `Device`. `start` chooses between them.
- `foreign`, `results`, `launching` and `tables`: what `gpu` needs to read other libraries' arrays,
  to return its own, and to launch.
- `prepared`: replays a step's launches, to save time on the host.

In this folder, except in `expand` and `sum_streams`, a stream is a CUDA stream. `strides` count
bytes, and `steps` are strides that count entries. An `owner` is an object that keeps an address or
a handle valid.
"""
