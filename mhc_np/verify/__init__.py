"""Check any implementation of mHC, and learn what is wrong with it."""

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
