"""`python -m gramfit`."""

import sys

from gramfit._cli import main

if __name__ == "__main__":
    sys.exit(main())
