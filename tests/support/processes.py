"""Code in a fresh Python process."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import mhc_np

# A process that starts here imports the copy that is under test, and shares its compiled kernels.
BESIDE_THE_PACKAGE = Path(mhc_np.__file__).parents[1]


def python(code, cwd=BESIDE_THE_PACKAGE, **env):
    """What it printed. It must exit with 0, and a hang ends as a failure."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(
        command, env=os.environ | env, cwd=cwd, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
