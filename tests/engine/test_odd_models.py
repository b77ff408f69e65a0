"""Models that could mislead the fast path. Each must adapt as a plain PyTorch loop does."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from tta_core import Network, adapt
from tta_core.engine.fusion import FusedBlock
from tta_core.network import norm_affine, private_copy
from tta_core.parts.losses import entropy


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.relu = (
            nn.Conv2d(8, 8, 3, padding=1),
            nn.BatchNorm2d(8),
            nn.ReLU(True),
        )

    def forward(self, x):
        out = self.bn(self.conv(x))
        out += x
        return self.relu(out)


class SharedModules(Block):
    def forward(self, x):
        return self.relu(self.bn(self.conv(self.relu(self.bn(self.conv(x))))))


class ReadsBeforeTheRelu(Block):
    def forward(self, x):
        out = self.bn(self.conv(x))
        return out.relu() - out


class InPlaceReluSeenThroughAnAlias(Block):
    def forward(self, x):
        out = self.bn(self.conv(x))
        self.relu(out)
        return out


class ChangesTheInputMidChain(Block):
    def forward(self, x):
        x = x * 1
        out = self.bn(self.conv(x))
        return (out + x.data.neg_()).relu()


class AddsInPlaceToAnAlias(Block):
    def forward(self, x):
        alias = total = x - 1
        total += self.bn(self.conv(x))
        return alias + total


class BranchesOnValues(Block):
    def forward(self, x):
        out = self.bn(self.conv(x))
        return out.relu() if len(x) == 2 or x.sum() < 0 else out.tanh()


class BranchesOnType(Block):
    def forward(self, x):
        out = self.bn(self.conv(x))
        return out.tanh() if isinstance(x, torch.Tensor) else out.relu()


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class CustomGradient(Block):
    def forward(self, x):
        return Reverse.apply(self.relu(self.bn(self.conv(x))))


class PartlyWithoutGradient(Block):
    def forward(self, x):
        with torch.no_grad():
            gate = x.sigmoid()
        return self.relu(self.bn(self.conv(x))) * gate


class PartlyWithoutAutocast(Block):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.relu(self.bn(self.conv(x.float())))


class Remembers(Block):
    def __init__(self):
        super().__init__()
        self.memory = {}

    def forward(self, x):
        self.memory["last"] = out = self.relu(self.bn(self.conv(x)))
        return out


class ReadsItsChildsMemory(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = Remembers()

    def forward(self, x):
        return self.child(x) + self.child.memory.pop("last")


class BroadcastShortcut(Block):
    def forward(self, x):
        return self.relu(self.bn(self.conv(x)) + x.mean((2, 3), keepdim=True))


class NumberAsShortcut(Block):
    def forward(self, x):
        return self.relu(self.bn(self.conv(x)) + x.ndim)


class Views(Block):
    def forward(self, x):
        return super().forward(x).view(len(x), -1).view(x.shape)


class Hooked(Block):
    def __init__(self):
        super().__init__()
        self.bn.register_forward_hook(lambda layer, inputs, output: output * 2)
        self.conv.register_forward_pre_hook(lambda layer, inputs: inputs[0].flip(2))


class BackwardHook(Block):
    def __init__(self):
        super().__init__()
        self.conv.register_full_backward_hook(lambda layer, grad_in, grad_out: (grad_in[0] * 3,))


class Widens(nn.Sequential):
    def __init__(self):
        widen = nn.Conv2d(8, 32, 1), nn.BatchNorm2d(32), nn.ReLU()
        super().__init__(*widen, nn.MaxPool2d(3, 2, ceil_mode=True), nn.Conv2d(32, 8, 1, stride=2))


class OddLayers(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.utils.parametrizations.weight_norm(nn.Conv2d(8, 8, 1)),
            nn.BatchNorm2d(8, affine=False),
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(8, track_running_stats=False),
            nn.utils.spectral_norm(nn.Conv2d(8, 8, 3, padding="same")),
            nn.SyncBatchNorm(8),
            nn.Conv2d(8, 8, (3, 1), (2, 1), (2, 0), dilation=2, groups=2),
            nn.BatchNorm2d(8),
            nn.ReLU(),
        )


BLOCKS = [Block, *Block.__subclasses__(), ReadsItsChildsMemory, Widens, OddLayers]


def model_around(block):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stem = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
        head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 5))
        return nn.Sequential(stem, block(), head).eval()


def batches():
    return torch.randn(3, 6, 3, 10, 10, generator=torch.Generator().manual_seed(0))


def plain_tent(model, lr):
    model = private_copy(model).requires_grad_(False)
    for layer in Network(model).batch_norms:
        layer.requires_grad_().running_mean = layer.running_var = None
    optimizer = torch.optim.SGD(norm_affine(Network(model)), lr, momentum=0.9)
    for x in batches():
        logits = model(x)
        optimizer.zero_grad()
        entropy(logits).mean().backward()
        optimizer.step()
        yield logits.detach()


@pytest.mark.parametrize("block", BLOCKS)
def test_it_predicts_and_adapts_as_plain_pytorch(block, fuse_everything):
    model = model_around(block)
    tent, source = adapt(model, "tent", optimizer="sgd", lr=1.0), adapt(model, "source")
    for x, expected in zip(batches(), plain_tent(model, lr=1.0), strict=True):
        torch.testing.assert_close(tent(x), expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(source(x), model(x).detach(), rtol=1e-4, atol=1e-5)
    rough = adapt(model, "tent", precision="bf16")(x)
    torch.testing.assert_close(rough, adapt(model, "tent")(x), rtol=0.05, atol=0.05)


@pytest.mark.parametrize(
    ("block", "fused"),
    [
        (Block, True),
        (SharedModules, True),
        (CustomGradient, False),
        (PartlyWithoutAutocast, False),
        (BranchesOnType, False),
    ],
)
def test_one_doubtful_block_leaves_the_others_fused(block, fused):
    tta = adapt(model_around(block), "tent")
    tta(batches()[0])
    assert [isinstance(m.forward, FusedBlock) for m in tta.net.model[:2]] == [True, fused]


def test_a_hook_added_later_still_fires():
    tta, seen = adapt(model_around(Block), "tent"), []
    tta(batches()[0])
    tta.net.model[1].bn.register_forward_hook(lambda layer, inputs, output: seen.append(layer))
    tta(batches()[0])
    assert len(seen) == 1


def test_a_subclass_with_its_own_arithmetic_is_refused_not_ignored():
    class ByHand(nn.BatchNorm2d):
        def forward(self, x):
            return x - self.running_mean[:, None, None]

    with pytest.raises(ValueError, match="ByHand does not call"):
        adapt(model_around(lambda: ByHand(8)), "batch_norm")(batches()[0])


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile])
def test_wrappers_are_looked_through(wrap):
    model, x = model_around(Block), batches()[0]
    assert adapt(wrap(model), "tent")(x).equal(adapt(model, "tent")(x))


def test_a_pruned_layer_that_learns_is_never_remembered():
    model = model_around(Block)
    prune.l1_unstructured(model[1].conv, "weight", 0.5)
    x = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    fast, plain = (
        adapt(model, "conjugate_pl", params="all", lr=0.1, fast=f) for f in (True, False)
    )
    for _ in range(3):
        torch.testing.assert_close(fast(x), plain(x), rtol=1e-3, atol=1e-4)
    assert "forward" not in vars(fast.net.model[1].conv)
