"""Makes `python -m tailrace_broker` the same as `tailrace`."""

import sys

from .cli import main

if __name__ == "__main__":
    sys.exit(main())
