"""From wrong outputs to their cause. `catalogue` has a record for each fault."""
