"""Tiles on a CPU, where each entry is a SIMD vector.

`registers` has the sizes of this CPU's vectors. `memory` loads and stores tiles, `shuffles` moves
values between lanes, `wide` loads and stores float64 tiles from any array, and `workspace` holds
what does not fit in the registers.

An `intrinsic` runs while a kernel is compiled. It takes the types of its arguments, and returns a
signature and a function that emits the code. Its docstring says what that code does.
"""
