"""torch: a fit is one registered operation, on the kernel of the tensors' device."""

from gramfit._backends.compilable import wrap_members
from gramfit._backends.torch.operation import BACKEND

__all__ = ["BACKEND"]

wrap_members()
