"""`python -m pinwire`."""

import sys

from pinwire.cli import main

if __name__ == "__main__":
    sys.exit(main())
