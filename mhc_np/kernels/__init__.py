"""The compiled backends, `cpu` and `cuda`, and what they share.

Read `tile` first, the small language in which all kernels are written, and then either backend.
`sinkhorn` has the steps that both use for small matrices, `thresholds` says when a value is too
small for float32, and `runtime` has the disk cache and the threads.

Nothing here is imported until it is used, except `runtime.threads`.
"""
