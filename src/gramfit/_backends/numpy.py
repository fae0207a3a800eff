"""NumPy."""

from __future__ import annotations

import numpy as np

from gramfit._backends.seam import Backend

BACKEND = Backend("numpy", np, to_host=np.asarray)
