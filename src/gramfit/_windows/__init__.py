"""Rolling fits. Which rows each window holds is worked out on the host; the sums are the core's.

times     `on`, and spans of it
schedule  from `rolling`'s arguments to `Windows`
merges    the sums of every window, for backends that have no kernel
fit       the fits, and their derivative
last_rows the residual and leverage of each window's own row, in double-double
"""
