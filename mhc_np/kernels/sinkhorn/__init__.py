"""The parts of Sinkhorn that the CPU and GPU kernels share."""
