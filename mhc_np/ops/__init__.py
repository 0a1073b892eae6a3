"""The public functions. Each checks its arguments, picks a backend, and restores the user's shapes.

Read `mixing` first: it is the shortest example of that pattern. It rests on three modules:

- `places`: a *place* is where a call's arrays lie, on the host or on a GPU. It *takes* each
  argument from the user, and *gives* each result back.
- `inputs`: `Streams` holds the checked x, and checks the other arguments against it. The user's
  *leading* axes become one token axis on the way in, and are *restored* on the way out.
- `backends`: which `Backend` runs a call.

`coefficients`, `sinkhorn` and `ends` have the other single steps. `layer` and `stack` have the
functions that chain steps, and `layer_pass` and `stack_pass` do that chaining. `kept`
guards what a pullback reads. `history`,
`simplex`, `projections` and `initial` can each be read alone.

A *static* layer has only a bias, so its coefficients are the same for every token. A *pullback* is
a function that runs the backward pass of a call that has been made.
"""
