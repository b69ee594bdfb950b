"""`python -m ftorch` is the `ftorch` command."""

import sys

from ftorch.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
