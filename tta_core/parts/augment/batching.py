"""Drawing parameters on the host, and applying them to parts of a batch."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

BLOCK = 2**18  # elements: a block and its temporaries stay in the cache


def host_rng(generator: torch.Generator) -> np.random.Generator:
    """A NumPy generator seeded by `generator`: it has more distributions and cheaper calls."""
    return np.random.default_rng(int(torch.randint(2**62, (), generator=generator, device="cpu")))


def send(values: np.ndarray, x: Tensor) -> Tensor:
    """`values` on the device of `x`, and in its dtype if they are floats."""
    dtype = x.dtype if values.dtype.kind == "f" else None
    return torch.from_numpy(values).to(x.device, dtype, non_blocking=True)


def per_image(values: np.ndarray, x: Tensor) -> Tensor:
    """One value an image, or one for all, shaped to broadcast against `x`."""
    return send(values.reshape(-1, 1, 1, 1), x)


@torch.no_grad()
def in_blocks(x: Tensor, transform: Callable[[Tensor, slice], Tensor]) -> Tensor:
    """Collect `transform(copy of x[rows], rows)` in a channels-last batch.

    The copy is contiguous, since arithmetic across channels vectorises only over whole planes, and
    may be overwritten. On a CPU, small blocks avoid the page faults of batch-sized temporaries.
    Draw parameters beforehand, so that they do not depend on the blocks.
    """
    out = torch.empty_like(x, memory_format=torch.channels_last)
    step = max(1, BLOCK // x[0].numel()) if x.is_cpu else len(x)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        block = transform(x[rows].clone(memory_format=torch.contiguous_format), rows)
        # A single copy would make the few channels its inner loop, which is much slower.
        for target, plane in zip(out[rows].unbind(1), block.unbind(1), strict=True):
            target.copy_(plane)
    return out


def apply_where(
    x: Tensor, chosen: np.ndarray, operation: Callable[..., Tensor], *parameters: np.ndarray
) -> Tensor:
    """`x` with `operation(images, *their parameters)` for the chosen images; may overwrite `x`."""
    (rows,) = chosen.nonzero()
    if len(rows) == 0:
        return x
    if len(rows) == len(x):
        return operation(x, *parameters)
    own = [values[rows] for values in parameters]
    if len(rows) == 1:  # the usual case for large images, and a view saves two copies
        image = x[rows[0] : rows[0] + 1]
        image.copy_(operation(image, *own))
        return x
    index = send(rows, x)
    return x.index_copy_(0, index, operation(x.index_select(0, index), *own))
