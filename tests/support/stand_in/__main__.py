"""The command `mhc-np`, on the stand-in: PYTHONPATH=tests python -m support.stand_in check-gpu"""

from mhc_np.cli import main
from support import stand_in

stand_in.install()
raise SystemExit(main())
