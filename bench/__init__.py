"""gramfit's benchmark: `python -m bench --help`. The method is in docs/benchmarks.md."""
