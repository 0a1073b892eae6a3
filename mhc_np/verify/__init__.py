"""Check any implementation of mHC, and learn what is wrong with it."""

from mhc_np.verify.auditing import audit
from mhc_np.verify.checking import check, identify
from mhc_np.verify.comparing import compare
from mhc_np.verify.report import Fault, Report

__all__ = ["Fault", "Report", "audit", "check", "compare", "identify"]
