"""For tests that start another Python process."""

import os
import sys


def environment(**variables):
    """Environment variables under which that process can import what this one can."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
