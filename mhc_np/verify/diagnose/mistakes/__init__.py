"""The mistakes in a formula that the verifier can replay. Each is a record over its description.

To add one, give `Variant` a field, let a step in `spec.steps` read it, and describe it in the
module for that step.
"""

import importlib

from mhc_np.verify.diagnose.mistakes.register import MISTAKES

# In the order of the steps, which is that of a report's faults.
for _module in ("projection", "gates", "residual", "mixing", "norm_weights", "simplex", "backward"):
    importlib.import_module(f"{__name__}.{_module}")

__all__ = ["MISTAKES"]
