"""Entry point of `python -m feature_frontend.cli`."""

import sys

from feature_frontend.cli.main import main

sys.exit(main())
