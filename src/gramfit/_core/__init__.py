"""The numerical core, written against the Array API alone."""

from gramfit._core.fitting import exact_sums, fit, minimum_norm, solve_sums

__all__ = ["exact_sums", "fit", "minimum_norm", "solve_sums"]
