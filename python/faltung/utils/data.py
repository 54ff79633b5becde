"""Another name for `faltung.data`."""

import sys

from faltung.data import *  # noqa: F403 (for type checkers, which do not run the loop below)

for _part in (".dataloader", ".dataset", ".sampler", ""):
    sys.modules[__name__ + _part] = sys.modules["faltung.data" + _part]
