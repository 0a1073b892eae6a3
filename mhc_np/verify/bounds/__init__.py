"""Arithmetic in float64 that knows how far an honest port may be from each value.

An *honest* port computes the right formula, and errs only by rounding. A *bound* is the most by
which its value may differ from ours, and a *unit* is the relative error of one rounding.

Read the files in this order:

- `formats`: float and quantised types, a port's precision, and what it may declare that it rounds.
- `arithmetic`: sums and products that carry a bound.
- `tape`: the same with gradients. The steps in `spec` are written on it.
- `probing`: the bounds of Sinkhorn and the projections, which are measured.
"""
