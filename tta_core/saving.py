"""The header of a saved adapter state: its format, and what it may be loaded into.

Everything is a tensor, so a state fits in a safetensors file as it is.
"""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

FORMAT = 1
Signature = tuple[tuple[int, ...], torch.dtype]  # of one input


def header(method: str, weights: bytes, signature: Signature | None) -> dict[str, Tensor]:
    fields: dict[str, object] = {"format": FORMAT, "method": method, "weights": weights.hex()}
    if signature is not None:
        fields |= {"shape": signature[0], "floating": signature[1].is_floating_point}
    return {"header": torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)}


def unpack(
    saved: Mapping[str, Tensor], method: str, weights: bytes
) -> tuple[Signature | None, dict[str, Tensor]]:
    """The input's signature (None if saved before the first batch) and the state's tensors."""
    if "header" not in saved:
        raise ValueError("This is not an adapter's state_dict(): it has no 'header' entry.")
    fields = json.loads(bytes(saved["header"].tolist()))
    if fields["format"] > FORMAT:
        raise ValueError(f"The state has format {fields['format']}. Upgrade tta_core to load it.")
    if fields["method"] != method:
        raise ValueError(f"The state was saved by {fields['method']}, and this is {method}.")
    if fields["weights"] != weights.hex():
        raise ValueError("The state was saved from a source model with other weights.")
    tensors = {name: tensor.detach() for name, tensor in saved.items() if name != "header"}
    if "shape" not in fields:
        return None, tensors
    return (tuple(fields["shape"]), torch.float32 if fields["floating"] else torch.long), tensors
