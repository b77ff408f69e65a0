"""What a method needs of the model, the source data and the inputs, and what to do without."""

from collections.abc import Collection

from torch import Tensor, nn

from tta_core.card import Need
from tta_core.network import Network, norm_affine
from tta_core.prepared import ZERO_SHOT

MEANINGS: dict[Need, str] = {
    "batch_norm": "BatchNorm",
    "norm": "a norm layer",
    "features": "a last linear layer",
    "maps": "convolutional feature maps",
    "tokens": "a vision transformer",
    "source": "source data",
    "labels": "source labels",
    "images": "images",
    "pixels": "grey or RGB images in [0, 1]",
}
SLACK = 0.25  # resampling or added noise may leave [0, 1] by a little; normalising goes far beyond


def check_model(name: str, needs: Collection[Need], net: Network, has_source: bool) -> None:
    if "batch_norm" in needs and not net.batch_norms:
        raise ValueError(
            f"{name} needs BatchNorm layers, and the model has none. Use 'tent', which also "
            "adapts GroupNorm and LayerNorm, or 't3a', which needs no norm layer."
        )
    if "norm" in needs and not norm_affine(net):
        raise ValueError(
            f"{name} needs norm layers with a scale or shift to learn (BatchNorm, GroupNorm, "
            "LayerNorm), and the model has none. Use 't3a' or 'lame'."
        )
    if "source" in needs and not has_source:
        batches = "batches of (images, labels)" if "labels" in needs else "batches"
        raise ValueError(
            f"{name} needs clean images from the model's own domain. Pass source={batches}, "
            "or use a method that needs none, such as 'eta'."
        )


def check_recipe(name: str, recipe: str, model: nn.Module) -> None:
    found = getattr(model, "recipe", None)
    if not recipe or found == recipe:
        return
    if recipe == ZERO_SHOT:
        raise ValueError(
            f"{name} needs a model with a text encoder. Call "
            "load_model('google/siglip-base-patch16-224', classes=[names]), or use 'zero' or 'tda'."
        )
    other = f", and this one is prepared for {found!r}" if found else ""
    data = "" if recipe == "dda" else ", (images, labels)"
    raise ValueError(
        f"{name} needs a model that was prepared for it{other}. Call "
        f"tta_core.prepare.prepare(model, {recipe!r}{data}) and adapt what it returns."
    )


def check_shape(name: str, needs: Collection[Need], shape: tuple[int, ...]) -> None:
    """`shape` is that of one input."""
    for need in ("pixels", "images"):
        if need in needs and (len(shape) != 3 or (need == "pixels" and shape[0] not in (1, 3))):
            raise ValueError(
                f"{name} needs {MEANINGS[need]}, shaped (N, C, H, W), and these have shape "
                f"{shape} each. Use a method that takes any input, such as 'eta'."
            )


def check_values(name: str, needs: Collection[Need], x: Tensor) -> None:
    """Changing the colours of a normalised image would silently wreck it."""
    if "pixels" in needs and not x.is_meta:
        low, high = map(float, x.aminmax())
        if low < -SLACK or high > 1 + SLACK:
            raise ValueError(
                f"{name} changes colours, so it needs pixels in [0, 1], and these run from "
                f"{low:.3g} to {high:.3g}. Move the normalisation into the model, as in "
                "nn.Sequential(Normalize(mean, std), model), or use a method such as 'eta'."
            )
