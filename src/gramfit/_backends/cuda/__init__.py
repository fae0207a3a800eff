"""The CUDA kernels, for CuPy, torch and JAX alike. Nothing here imports one of those.

| Module | Job |
|---|---|
| `variants`, `plan` | Which kernels a job takes, and how its work is cut up |
| `job`, `program` | What the kernels and the launcher are given |
| `compiler`, `card`, `selfcheck` | Compiling, loading and trusting kernels on a device |
| `launch`, `results`, `backend` | Running them on the arrays of an eager library |
"""
