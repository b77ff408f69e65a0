"""Early exits that cost nothing."""

from torch import Tensor


def known_true(flag: Tensor) -> bool:
    """Whether a flag is set and free to read. Reading it from a GPU would stall the step, so
    there the answer is no: use this only to skip work whose result a mask would discard."""
    return flag.is_cpu and bool(flag)
