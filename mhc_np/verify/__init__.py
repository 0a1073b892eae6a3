"""Check any implementation of mHC, and learn what is wrong with it."""

# The implementation is called the port. It is verified as a function (`check_function`), from
# arrays (`compare_arrays`), from files (`check_files`) or as a whole model (`model`).
# `audit_inputs` rates a user's own test, and `report` has the results.
#
# The subpackages build on each other in this order, and each begins with a map of its files:
# `bounds`, `spec`, `judge`, `ports`, `diagnose`, `files`, `model`.

from mhc_np.verify.audit_inputs import audit
from mhc_np.verify.check_function import cases, check, identify
from mhc_np.verify.compare_arrays import compare
from mhc_np.verify.model.check import check_model
from mhc_np.verify.model.hooks import record
from mhc_np.verify.report import Fault, Report

__all__ = [
    "Fault",
    "Report",
    "audit",
    "cases",
    "check",
    "check_model",
    "compare",
    "identify",
    "record",
]
