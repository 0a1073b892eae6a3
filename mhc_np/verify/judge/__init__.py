"""Comparing what a port returned with what it should have.

An *observation* is a port's inputs and outputs. Judging it against a variant gives a *verdict* for
each output, and an output with any wrong entry is a *failure*. A *row* is one token that an
observation keeps. An error's *excess* is its size in bounds, before the output was rounded.

Read `verdict`, then `observation`, and then `repeated_tokens`, which handles large calls.
"""
