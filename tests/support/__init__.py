"""What the tests share: independent oracles, comparisons, and the table of operations."""
