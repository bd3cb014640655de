"""`python -m robopolicy`, which is how launchers such as accelerate's start it."""

import sys

from robopolicy.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
