"""From wrong outputs to their cause.

A *fault* is what a report names. A *mistake* is a fault that can be *replayed*: the reference is
edited by one of the mistake's *forms*, and then matches the port. The *misfit* says how far from
the port a variant still is. A *finder* takes the *evidence*, and accounts for some of its failures
or for none. An *experiment* calls the port again, with one thing changed.

Read the files in this order:

- `check_run`: one run of `check`. `calling` has its tests of strides, state and races.
- `conclusion`: from observations to a report, for files too.
- `evidence`, then `causes`: the search, which tries the finders in turn.
- `forms`, `mistakes`, `fitting`, `replay`, then `naming`: the finder that replays mistakes.
- `positions`, `noise`, `overflow` and `solvers`: the other finders.
- `unknown` and `locate`: describing what has no name, and finding its step.

`experiments` and `words` serve all of these. The thresholds here are heuristics, tuned on the
tests' ports. Each one's comment says what it guards against.
"""
