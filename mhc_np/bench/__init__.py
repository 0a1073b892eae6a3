"""Times ports of mHC. ``clock`` does the timing, for the package's own benchmarks too."""
