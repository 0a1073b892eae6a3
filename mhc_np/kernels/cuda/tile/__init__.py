"""Tiles on a GPU, where each thread holds its own.

Read `memory` first: it has the loads, the stores and the sums across a warp. `reductions` builds
sums over a block from those. `llvm` generates the code of `memory`, and a kernel's reader can skip
it.
"""
