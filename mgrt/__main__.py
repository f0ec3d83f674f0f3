"""`python -m mgrt` is the `mgrt` command."""

import sys

from mgrt.cli import main

sys.exit(main())
