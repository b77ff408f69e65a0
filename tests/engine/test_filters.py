import pytest
import torch
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from torch import nn

from tta_core.engine import arena
from tta_core.engine.frozen import Conv

pairs = {
    name: st.tuples(*[st.integers(*limits)] * 2)
    for name, limits in {
        "stride": (1, 2),
        "padding": (0, 2),
        "dilation": (1, 2),
        "size": (1, 9),
    }.items()
}


@pytest.mark.parametrize("smallest", [1, 1 << 40], ids=["into the arena", "into oneDNN's memory"])
@pytest.mark.parametrize("bf16", [False, True])
@settings(
    max_examples=100,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@example(
    channels=(1, 1, 1),
    kernel=3,
    bias=False,
    images=2,
    stride=(1, 2),
    padding=(0, 0),
    dilation=(1, 1),
    size=(4, 4),
)
@example(
    channels=(3, 16, 1),
    kernel=1,
    bias=True,
    images=3,
    stride=(1, 2),
    padding=(1, 1),
    dilation=(1, 2),
    size=(7, 1),
)
@given(
    channels=st.sampled_from([(1, 1, 1), (1, 8, 1), (8, 1, 1), (3, 16, 1), (8, 8, 8), (8, 32, 2)]),
    kernel=st.sampled_from([1, 3, (1, 3), 2]),
    bias=st.booleans(),
    images=st.integers(1, 3),
    **pairs,
)
def test_any_geometry_matches_conv2d(
    smallest, bf16, channels, kernel, bias, images, stride, padding, dilation, size
):
    generator, (inputs, outputs, groups) = torch.Generator().manual_seed(0), channels
    layer = nn.Conv2d(
        inputs, outputs, kernel, stride, padding, dilation, groups, bias
    ).requires_grad_(False)
    assume(
        all(
            n + 2 * p > d * (k - 1)
            for n, p, d, k in zip(size, padding, dilation, layer.kernel_size, strict=True)
        )
    )

    def integers(shape):  # small enough for bfloat16 to hold every sum exactly
        return torch.randint(-1, 2, shape, generator=generator).float()

    for parameter in layer.parameters():
        parameter.copy_(integers(parameter.shape))
    x = integers((images, inputs, *size)).requires_grad_()
    expected = layer(x)
    dy = integers(expected.shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arena, "SMALLEST", smallest)
        with torch.autocast("cpu", enabled=bf16):
            y = Conv(layer)(x)
            joined = Conv(layer).filter(x)(x.detach().to(y.dtype), dy.to(y.dtype), relu=True)
        assert y.float().equal(expected)
        assert joined.float().equal((expected + dy).relu())
        assert torch.autograd.grad(y, x, dy)[0].equal(torch.autograd.grad(expected, x, dy)[0])
