"""The numerical core, written against the Array API alone. It is the kernels' specification."""
