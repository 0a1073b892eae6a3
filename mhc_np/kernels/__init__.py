"""The compiled backends, `cpu` and `cuda`, and what they share.

Nothing here is imported until it is used, except `runtime.threads`.
"""
