"""Rolling fits. Which rows each window holds is worked out on the host; the sums are the core's.

- `spans` reads `on`, and spans of it.
- `schedule` turns `rolling`'s arguments into `Windows`.
- `merges` has the sums of every window, for backends that have no kernel.
- `every_window` has the fits, and their derivative.
- `decay` has what the rows of each window are worth under a half-life.
- `last_rows` has the residual and leverage of each window's own row, in double-double.
"""
