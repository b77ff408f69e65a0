"""The fast path against plain autograd on real architectures."""

import copy

import pytest
import timm
import torch
import torchvision

from tta_core import Network, adapt
from tta_core.engine.fusion import FusedBlock
from tta_core.network import BatchNorm
from tta_core.parts.losses import entropy

# Name, and whether it has BatchNorm → ReLU chains that tracing should find.
ARCHITECTURES = {
    "torchvision/resnet18": True,
    "torchvision/resnext50_32x4d": True,
    "torchvision/densenet121": True,
    "torchvision/mobilenet_v3_small": True,
    "torchvision/shufflenet_v2_x0_5": True,
    "torchvision/regnet_y_400mf": True,
    "timm/resnet10t": True,
    "timm/test_efficientnet": False,
    "timm/test_efficientnet_gn": False,
    "timm/test_convnext": False,
    "timm/test_vit": False,
}


def build(name, generator):
    library, architecture = name.split("/")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        create = torchvision.models.get_model if library == "torchvision" else timm.create_model
        sized = {"img_size": 64} if "vit" in name else {}
        model = create(architecture, num_classes=10, **sized).eval()
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1:  # zero-initialised scales would hide whole branches
            spread = 0.5 * torch.rand(len(tensor), generator=generator) - 0.25
            tensor.copy_(spread + name.endswith(("weight", "var", "gamma")))
    return model


def by_plain_autograd(model, x, params="norm"):
    model = copy.deepcopy(model)
    for layer in model.modules():
        if isinstance(layer, BatchNorm):
            layer.train()
    logits = model(x)
    gradients = torch.autograd.grad(entropy(logits).mean(), Network(model).parameters(params))
    return logits.detach(), torch.cat([g.flatten() for g in gradients])


def by_the_fast_path(model, x, **settings):
    """After one step of SGD from rest, the velocity is the gradient."""
    tta = adapt(model, "tent", optimizer="sgd", **settings)
    return tta(x), tta.state_dict()["adapted.sgd.velocity"], tta


def gap(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("params", ["norm", "all"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_and_gradients_match_plain_autograd(name, params, fuse_everything):
    generator = torch.Generator().manual_seed(0)
    model, x = build(name, generator), torch.rand(4, 3, 64, 64, generator=generator)
    exact = by_plain_autograd(copy.deepcopy(model).double(), x.double(), params)

    *ours, tta = by_the_fast_path(copy.deepcopy(model).double(), x.double(), params=params)
    assert max(map(gap, ours, exact)) < 1e-9
    assert tta.net.fast
    fused = any(isinstance(m.forward, FusedBlock) for m in tta.net.model.modules())
    assert fused == ARCHITECTURES[name]

    # In float32, rounding tips a few ReLUs, in plain PyTorch as well.
    logits, gradient, _ = by_the_fast_path(model, x, params=params)
    assert gap(logits, exact[0]) < 1e-3
    assert gap(gradient, exact[1]) < 3e-2


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 5e-2)])
def test_folded_forward_matches_the_model(name, precision, tolerance, fuse_everything):
    generator = torch.Generator().manual_seed(0)
    model, x = build(name, generator), torch.rand(3, 3, 64, 64, generator=generator)
    tta = adapt(model, "source", precision=precision)
    with torch.no_grad():
        assert gap(tta(x), model(x)) < tolerance
    assert tta.net.fast


@pytest.mark.parametrize("params", ["norm", "all"])
def test_bfloat16_gradients_are_as_good_as_autocasts(params, fuse_everything):
    generator = torch.Generator().manual_seed(0)
    model = build("torchvision/resnet18", generator)
    x = torch.rand(8, 3, 64, 64, generator=generator)
    _, exact = by_plain_autograd(model, x, params)
    _, ours, _ = by_the_fast_path(model, x, precision="bf16", params=params)
    _, plain, _ = by_the_fast_path(model, x, precision="bf16", params=params, fast=False)
    assert gap(ours, exact) < 1.2 * gap(plain, exact) < 1


def test_backward_keeps_one_activation_and_one_bit_a_norm_layer(fuse_everything):
    generator = torch.Generator().manual_seed(0)
    model = build("torchvision/resnext50_32x4d", generator)
    x = torch.rand(8, 3, 64, 64, generator=generator)

    def bytes_kept(fast):
        tta, kept = adapt(model, "tent", fast=fast), {}
        tta(x)

        def keep(tensor):
            if len(tensor.shape) != 4 or len(tensor) == len(x):  # not the filters
                kept[tensor.data_ptr()] = tensor.nbytes
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            tta(x)
        return sum(kept.values())

    assert bytes_kept(fast=True) < 0.62 * bytes_kept(fast=False)
