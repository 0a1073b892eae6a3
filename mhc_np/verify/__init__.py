"""Check any implementation of mHC, and learn what is wrong with it."""

# The implementation is called the port. Each file builds only on those before it:
#
#   what is right      `bounds/`, `spec/`
#   judging a port     `judge`, `report`, `frameworks`, `port`, `calling`
#   naming its faults  `forms`, `mistakes`, `readings`, `evidence`, `fitting`, `patterns`, `search`
#   the verdict        `conclusion`
#   files              `manifest`, `recording`, `dumps`, `vectors`, `check_files`
#   functions          `check_function`, `audit_inputs`
#   whole models       `trace`, `recorder`, `traced_model`, `model_mistakes`, `check_trace`

from mhc_np.verify.audit_inputs import audit
from mhc_np.verify.check_function import cases, check, identify
from mhc_np.verify.check_trace import check_model
from mhc_np.verify.dumps import compare
from mhc_np.verify.recorder import record
from mhc_np.verify.report import Fault, Reading, Report

__all__ = [
    "Fault",
    "Reading",
    "Report",
    "audit",
    "cases",
    "check",
    "check_model",
    "compare",
    "identify",
    "record",
]
