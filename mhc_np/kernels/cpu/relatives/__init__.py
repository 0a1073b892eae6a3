"""The kernels for `mhc_np.relatives`, in files of the same names.

`attention` and `tanh` differ only in how they turn logits into coefficients. `states` has the rest.
"""
