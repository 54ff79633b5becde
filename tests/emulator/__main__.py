"""`PYTHONPATH=tests python -m emulator COMMAND...` runs a command with emulated GPUs."""

import os
import sys

from emulator import environment

os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
