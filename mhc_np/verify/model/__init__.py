"""Verifying the trace of a whole model against its checkpoint.

A *trace* has the tensors that a model had at each layer. Layers are numbered by k, and the exit
counts as the one after the last. Each is cut into *traced ops*, which are judged on the port's own
inputs, and its outcome is a *stage* of the report. A *cause* is a diagnosis that can be tried on
other layers, and its *scope* is the tokens in which it holds.

Read the files in this order:

- `check`, then `check_run`: `check_model`, and its loop over the layers.
- `trace`, `tokens` and `checkpoint_info`: reading the inputs.
- `traced_op`, `traced_model`, `ops`, then `gradients`: cutting the model into ops.
- `handover`: checking the streams between the layers.
- `causes`, `scopes`, `mistakes`, then `borrowing`: finding why a layer fails.
- `report`: the result.

`hooks` and `recorded` stand apart: they are `record`, which makes a trace.
"""
