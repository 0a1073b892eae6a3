import sys

from mhc_np.cli import main

if __name__ == "__main__":
    sys.exit(main())
