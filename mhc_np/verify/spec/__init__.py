"""What is verified: the steps, the ops made of them, and the cases that they run on.

A *variant* is an op with all that decides its results. The *intended* one is what the port should
compute. An *edit* changes a variant at a *site*, which is a named tensor of its steps. A
*placement* is a set of edits that does a declared rounding where the port does it.

A large case repeats a few distinct tokens, its *rows*, so that its reference stays cheap.

Read the files in this order:

- `steps`, then `operations`: the formulas, and the ops as lists of them. `sinkhorn` has more.
- `variant`, then `evaluation`: changing an op, and running it.
- `factors`, `cases`, then `inputs`: the cases, and their arrays.

The steps and the edits are handed an `Evaluation`, and import it only to name its type.
"""
