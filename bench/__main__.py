import os
import sys

# These pin OpenBLAS to another processor's kernels, which would handicap the peers. OpenBLAS reads
# them as it loads, so they go before NumPy is imported; one without the other is inconsistent.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX leaves room for others

from bench.cli import main

sys.exit(main())
