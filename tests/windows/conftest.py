from tests.api.conftest import cpu, eager, kernel

__all__ = ["cpu", "eager", "kernel"]
