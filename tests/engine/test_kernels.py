import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tta_core import adapt
from tta_core.conformance.models import batches, classifier
from tta_core.engine import fused


def channels_last(shape, dtype, generator):
    x = torch.randn(shape, generator=generator).to(dtype)
    return x.contiguous(memory_format=torch.channels_last).requires_grad_()


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    shape=st.tuples(
        st.integers(2, 9),
        st.sampled_from([1, 3, 16, 100, 1500]),
        st.integers(2, 9),
        st.integers(2, 9),
    ),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    own=st.booleans(),
    relu=st.booleans(),
    with_shortcut=st.booleans(),
)
def test_normalize_matches_batch_norm_add_relu(shape, dtype, own, relu, with_shortcut):
    generator = torch.Generator().manual_seed(0)
    x, shortcut, dy = (channels_last(shape, dtype, generator) for _ in range(3))
    weight, bias, mean, var = torch.rand(4, shape[1], generator=generator) + 0.1
    inputs = [x, weight.requires_grad_(), bias.requires_grad_(), *[shortcut] * with_shortcut]

    given = (None, None) if own else (mean.double(), var.double())
    exact = F.batch_norm(x.double(), *given, weight.double(), bias.double(), own)
    exact = exact + shortcut if with_shortcut else exact
    if own:
        mean, var = fused.moments(x)
    skip = shortcut if with_shortcut else None
    y = fused.Normalize.apply(
        x,
        weight,
        bias,
        skip,
        mean,
        (var + 1e-5).rsqrt(),
        (1.0, mean) if own else None,
        relu,
        False,
        None,
    )

    tolerance = 1e-4 if dtype == torch.float32 else 1e-2
    close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}
    torch.testing.assert_close(y, exact.relu() if relu else exact, **close)
    exact = exact * (y > 0) if relu else exact  # a value at zero may round either way
    torch.testing.assert_close(
        torch.autograd.grad(y, inputs, dy), torch.autograd.grad(exact, inputs, dy.double()), **close
    )


def test_moments_survive_a_large_mean():
    x = channels_last((8, 16, 32, 32), torch.float32, torch.Generator().manual_seed(0)) + 1e4
    var, mean = torch.var_mean(x.detach().double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(fused.moments(x), (mean.float(), var.float()), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_rounding_and_nan_are_pytorchs(dtype):
    x = channels_last((2, 8, 9, 9), dtype, torch.Generator().manual_seed(0)).detach()
    x[0, 0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    zeros, ones = torch.zeros(8), torch.ones(8)
    y = fused.Normalize.apply(x, 1.5 * ones, zeros, None, zeros, ones, None, True, False, None)
    torch.testing.assert_close(y, (x * 1.5).relu(), rtol=0, atol=0, equal_nan=True)


def test_the_thread_count_is_kept_and_changes_no_bit():
    x = channels_last((8, 16, 32, 32), torch.float32, torch.Generator().manual_seed(0))
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(torch.stack(fused.moments(x)))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(before)
    assert results[0].equal(results[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 1, 2), (3, 5, 7, 3), (4, 19, 8, 8)])
def test_the_median_and_each_images_moments_are_pytorchs(shape, dtype):
    x = channels_last(shape, dtype, torch.Generator().manual_seed(0)).detach()
    x = x - torch.linspace(-2, 2, shape[1]).view(-1, 1, 1).to(dtype)  # medians of either sign
    x = x.contiguous(memory_format=torch.channels_last)
    assert fused.median(x).equal(x.float().transpose(0, 1).flatten(1).median(1).values)
    var, mean = torch.var_mean(x.float(), (2, 3), correction=0)
    torch.testing.assert_close(fused.moments(x, per_image=True), (mean, var), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("fast", [True, False])
def test_the_gradient_flows_through_the_batchs_share_of_a_blend(fast, fuse_everything):
    def by_autograd(seen):
        return tuple(a.lerp(b, 0.3) for a, b in zip(seen.source, seen.batch, strict=True))

    gradients, (x,) = [], batches(1)
    for rule in (by_autograd, lambda seen: seen.blend(seen.source, 0.3)):
        tta = adapt(classifier(), "tent", optimizer="sgd", fast=fast)
        tta(x[:0])
        tta.net.normalize_with(rule)
        tta(x)
        gradients.append(tta.state_dict()["adapted.sgd.velocity"])
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
