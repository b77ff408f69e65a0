import random

import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as TF
from PIL import Image, ImageFilter, ImageOps
from torchvision.transforms import RandomResizedCrop

from tta_core.parts import augment
from tta_core.parts.augment import batching, colour, jitter, mixing, rearrange, spatial

GEOMETRIC = ["crop_flip", "flip", "quarter_turn", "shuffle_tiles"]
SHAPES = [(1, 1, 1, 1), (9, 3, 1, 7), (9, 3, 7, 1), (9, 1, 2, 2), (9, 3, 32, 32), (3, 3, 67, 30)]
BILINEAR = TF.InterpolationMode.BILINEAR
LEVEL = 1 / 255
every_view = pytest.mark.parametrize("name", augment.__all__)


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def images(*shape, dtype=torch.float32):
    return torch.rand(shape, generator=seeded(1), dtype=dtype)


def assert_close(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def from_pillow(image):
    return TF.pil_to_tensor(image)[None] / 255


def shares(views):
    """How often each distinct view occurs."""
    return views.flatten(1).unique(dim=0, return_counts=True)[1] / len(views)


@every_view
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_view_is_a_new_tensor_like_its_input_in_any_layout(name, shape, dtype):
    view, one = getattr(augment, name), images(1, *shape[1:], dtype=dtype)
    expanded = one.expand(shape)
    layouts = [expanded, expanded.clone(), expanded.clone(memory_format=torch.channels_last)]
    for seed, x in enumerate(layouts):
        before = x.clone()
        out = view(x, seeded(seed))
        assert (out.shape, out.dtype) == (x.shape, x.dtype)
        assert out.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()
        assert torch.equal(x, before)
        assert out.min() >= 0 and out.max() <= 1 + 1e-6
        assert_close(out, view(layouts[seed - 1], seeded(seed)))


@every_view
def test_generator_is_the_only_source_of_randomness(name):
    def global_states():
        numpy_state = np.random.get_state()
        return torch.get_rng_state().tolist(), str(numpy_state), random.getstate()

    view, x, generator = getattr(augment, name), images(32, 3, 8, 8), seeded()
    before = global_states()
    first = view(x, generator)
    assert global_states() == before
    torch.rand(1), np.random.rand(), random.random()
    assert torch.equal(view(x, seeded()), first)
    assert not torch.equal(view(x, generator), first)


@every_view
@pytest.mark.parametrize("side", [30, 66])
def test_nothing_is_read_back(name, side):
    # A meta tensor has no values to read.
    x = torch.empty(16, 3, side, side, device="meta")
    out = getattr(augment, name)(x, seeded())
    assert (out.shape, out.device) == (x.shape, x.device)


@every_view
@pytest.mark.parametrize("side", [32, 66])
def test_blocks_do_not_change_the_view(name, side, monkeypatch):
    view, x = getattr(augment, name), images(12, 3, side, side, dtype=torch.float64)
    whole = view(x, seeded())
    monkeypatch.setattr(batching, "BLOCK", 1)
    assert_close(view(x, seeded()), whole)


@every_view
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("side", [32, 66])
def test_devices_agree(name, side):
    view, x = getattr(augment, name), images(12, 3, side, side, dtype=torch.float64)
    # A value on the boundary between two 8-bit levels may round either way.
    assert (view(x.cuda(), seeded()).cpu() - view(x, seeded())).abs().mean() < 1e-4


@every_view
def test_autocast_and_autograd_do_not_matter(name):
    view, x = getattr(augment, name), images(8, 3, 10, 10)
    with torch.autocast("cpu"):
        out = view(x.clone().requires_grad_(), seeded())
    assert not out.requires_grad
    assert_close(out, view(x, seeded()))


@pytest.mark.parametrize("name", GEOMETRIC)
@pytest.mark.parametrize("side", [16, 66])
def test_geometric_views_take_any_channels_and_range(name, side):
    view, x = getattr(augment, name), images(4, 5, side, side)
    assert_close(view(-9 * x, seeded()), -9 * view(x, seeded()))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize(
    ("name", "amounts"),
    [
        ("brightness", [0.6, 1.4]),
        ("contrast", [0.6, 1.4]),
        ("saturation", [0.5, 1.5]),
        ("hue", [-1 / 6, -0.06, 0, 0.01, 0.1, 1 / 6]),
        ("gamma", [0.7, 1.3]),
    ],
)
def test_jitter_matches_torchvision(name, amounts, channels):
    x = images(len(amounts), channels, 24, 24)
    x[:, :, :12] = (x[:, :, :12] * 2).round() / 2  # greys, primaries and ties between channels
    expected = [getattr(TF, f"adjust_{name}")(*pair) for pair in zip(x, amounts, strict=True)]
    assert_close(getattr(colour, name)(x, np.array(amounts)), torch.stack(expected))


def test_greyscale_matches_torchvision():
    x = images(2, 3, 5, 5)
    assert_close(colour.greyscale(x.clone()), TF.rgb_to_grayscale(x, 3))


@pytest.mark.parametrize("size", [(32, 32), (21, 30)])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("degrade", [False, True])
def test_jitter_warp_matches_the_torchvision_pipeline(size, seed, degrade):
    x = 1.2 * images(3, 3, *size) - 0.1
    rng, (height, width) = batching.host_rng(seeded(seed)), size
    expected = x.clamp(0, 1)
    for operation, low, high in [jitter.BATCH_JITTER[i] for i in rng.permutation(5)]:
        expected = getattr(TF, f"adjust_{operation.__name__}")(expected, rng.uniform(low, high))
    expected = TF.pad(expected, [width // 2, height // 2], 0, "edge" if degrade else "reflect")
    angle, scale = rng.uniform(-15, 15), rng.uniform(0.9, 1.1)
    shift = [round(rng.uniform(-1, 1) * expected.shape[axis] / 16) for axis in (3, 2)]
    expected = TF.affine(expected, -angle, shift, scale, [0.0], BILINEAR)
    if rng.random() < 0.5:
        expected = expected.flip(3)
    if degrade:
        expected = TF.center_crop(TF.gaussian_blur(expected, 5, rng.uniform(0.001, 0.5)), size)
        expected = (expected + 0.005 * jitter.draw_noise(x, rng)).clamp(0, 1)
        assert_close(augment.jitter_warp_blur(x, seeded(seed)), expected, atol=1e-3)
    else:
        assert_close(augment.jitter_warp(x, seeded(seed)), TF.center_crop(expected, size), 1e-4)


def test_noise_is_standard_and_independent_between_images():
    noise = jitter.draw_noise(images(8, 3, 32, 32), np.random.default_rng(0)).flatten(1)
    assert_close(noise.cov(), torch.eye(8), atol=0.08)


def test_blur_matches_torchvision_and_nearly_pillow():
    x, sigmas = images(3, 3, 20, 27), [0.1, 0.9, 2.0]
    padded = TF.pad(x, [6], padding_mode="edge")
    expected = [TF.gaussian_blur(i, 13, sigma) for i, sigma in zip(padded, sigmas, strict=True)]
    blurred = jitter.wide_blur(x, np.array(sigmas))
    assert_close(blurred, torch.stack(expected)[..., 6:-6, 6:-6])
    boxes = from_pillow(TF.to_pil_image(x[2]).filter(ImageFilter.GaussianBlur(2)))
    assert (blurred[2] - boxes).abs().mean() < 2 * LEVEL


def test_crops_match_torchvision():
    x = images(3, 2, 20, 30)
    boxes = [[0, 0, 20, 30], [3, 11, 9, 14], [19, 29, 1, 1]]
    expected = [TF.resized_crop(i, *box, [20, 30]) for i, box in zip(x, boxes, strict=True)]
    assert_close(spatial.resized_crop(x, np.array(boxes)), torch.stack(expected))
    offsets = [[0, 0], [-2, 3], [1, -1]]
    expected = [TF.crop(i, *offset, 20, 30) for i, offset in zip(x, offsets, strict=True)]
    assert torch.equal(spatial.translate(x, np.array(offsets)), torch.stack(expected))


def pillow_operation(name, image, level):
    def affine(*matrix):
        return image.transform(image.size, Image.AFFINE, matrix, Image.BILINEAR)

    return {
        "autocontrast": ImageOps.autocontrast(image),
        "equalise": ImageOps.equalize(image),
        "posterise": ImageOps.posterize(image, 4),
        "solarise": ImageOps.solarize(image, 256 - int(25.6 * abs(level))),
        "rotate": image.rotate(int(3 * level), Image.BILINEAR),
        "shear_x": affine(1, 0.03 * level, 0, 0, 1, 0),
        "shear_y": affine(1, 0, 0, 0.03 * level, 1, 0),
        "translate_x": affine(1, 0, int(level * image.width / 30), 0, 1, 0),
        "translate_y": affine(1, 0, 0, 0, 1, int(level * image.height / 30)),
    }[name]


@pytest.mark.parametrize("name", mixing.OPERATIONS)
@pytest.mark.parametrize("size", [(9, 9), (32, 32), (70, 95)])
def test_augmix_operations_match_pillow(name, size):
    levels = [-0.97, -0.41, 0.11, 0.73]
    x = 0.1 + 0.87 * images(4, 3, *size) ** 2
    x[0, 1] = 0.4  # a flat channel
    pictures = [TF.to_pil_image(image) for image in x]
    out = mixing.OPERATIONS[name](torch.cat([from_pillow(p) for p in pictures]), np.array(levels))
    expected = [pillow_operation(name, *pair) for pair in zip(pictures, levels, strict=True)]
    # Pillow rounds down after stretching or interpolating.
    exact = not name.startswith(("auto", "rotate", "shear"))
    assert_close(
        out, torch.cat([from_pillow(p) for p in expected]), 1e-6 if exact else 1.01 * LEVEL
    )


def test_augmix_mixes_each_images_own_chains():
    x, rng = images(6, 3, 32, 32, dtype=torch.float64), batching.host_rng(seeded())
    crops = rearrange.draw_crop_flip(x, rng)(x.clone(), slice(None))
    choices, levels, weights = mixing.draw_chains(6, rng)
    operations = list(mixing.OPERATIONS.values())
    for i, view in enumerate(augment.augmix(x, seeded())):
        expected = weights[0, i] * crops[i]
        for k in range(3):
            chain = crops[i, None].clone()
            for choice, level in zip(choices[:, k, i], levels[:, k, i, None], strict=True):
                chain = operations[choice](chain, level) if choice >= 0 else chain
            expected += weights[1 + k, i] * chain[0]
        assert_close(view, expected)


def test_augmix_draws():
    choices, levels, weights = mixing.draw_chains(4000, np.random.default_rng(0))
    assert (choices >= 0).mean((1, 2)) == pytest.approx([1, 2 / 3, 1 / 3], abs=0.02)
    assert np.bincount(choices[0].ravel()) / 12000 == pytest.approx([1 / 9] * 9, abs=0.02)
    assert np.quantile(abs(levels), [0, 0.5, 1]) == pytest.approx([0.1, 0.55, 1], abs=0.01)
    assert (levels > 0).mean() == pytest.approx(0.5, abs=0.02)
    assert weights.sum(0) == pytest.approx(1)
    assert weights.mean(1) == pytest.approx([1 / 2, 1 / 6, 1 / 6, 1 / 6], abs=0.02)


@pytest.mark.parametrize(
    ("name", "size", "count"),
    [
        ("flip", (2, 3), 2),
        ("quarter_turn", (3, 3), 4),
        ("quarter_turn", (2, 3), 2),
        ("crop_flip", (8, 16), 3 * 5 * 2),
    ],
)
def test_discrete_views_are_equally_likely(name, size, count):
    views = getattr(augment, name)(images(1, 1, *size).expand(9000, -1, -1, -1), seeded())
    assert_close(shares(views), torch.full((count,), 1 / count), atol=0.3 / count)


@pytest.mark.parametrize(
    ("name", "side", "count"),
    [("jitter_warp", 16, 1), ("augmix", 16, 20), ("crop_flip", 65, 20), ("shuffle_tiles", 8, 20)],
)
def test_copies_of_one_image_share_a_draw_only_in_jitter_warp(name, side, count):
    views = getattr(augment, name)(images(1, 3, side, side).expand(20, -1, -1, -1), seeded())
    distances = (views[:, None] - views).abs().amax((2, 3, 4))
    assert (distances < 1e-5).sum() == 20 * 20 / count


@pytest.mark.parametrize("size", [(224, 224), (70, 200), (2, 300)])
def test_boxes_are_distributed_like_torchvisions(size):
    boxes = rearrange.draw_boxes(1000, *size, np.random.default_rng(0))
    assert boxes.min() >= 0 and (boxes[:, :2] + boxes[:, 2:] <= size).all()
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        draw, image = RandomResizedCrop.get_params, torch.empty(1, *size)
        expected = np.array([draw(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
    for statistic in (np.mean, np.std):
        assert statistic(boxes, 0) == pytest.approx(statistic(expected, 0), rel=0.12)


def test_contrastive_view_applies_each_step_at_its_rate():
    x = torch.tensor([0.5, 0.3, 0.2]).view(1, 3, 1, 1).repeat(3000, 1, 1, 16)
    x[..., 0] = 0.05
    views = augment.contrastive_view(x, seeded())
    flipped = views[:, 0, 0, 0] > views[:, 0, 0, -1]
    views = torch.where(flipped.view(-1, 1, 1, 1), views.flip(3), views)[:, :, 0]
    grey = views[..., 8].std(1) < 1e-6
    plain = (views[..., 8] - x[:, :, 0, 8]).abs().amax(1) < 1e-6
    blurred = (views[:, 0, 1] - views[:, 0, 8]).abs() > 1e-6  # too faint to see for σ < 0.2
    rates = torch.stack([flipped, grey, plain, blurred]).float().mean(1)
    assert_close(rates, torch.tensor([0.5, 0.2, 0.2 * 0.8, 0.475]), atol=0.03)


def test_tiles_move_whole_and_in_every_order():
    x = images(1, 2, 4, 6).expand(1500, -1, -1, -1)
    out = augment.shuffle_tiles(x, seeded(), grid=2)
    before, after = (t.unfold(2, 2, 2).unfold(3, 3, 3).flatten(2, 3) for t in (x, out))
    matches = (before[:, :, None] == after[:, :, :, None]).all((1, 4, 5))
    assert (matches.sum(1) == 1).all() and (matches.sum(2) == 1).all()
    assert_close(shares(out), torch.full((24,), 1 / 24), atol=0.02)


@pytest.mark.parametrize(("size", "tiled"), [((10, 15), [8, 12]), ((9, 1), [8, 4])])
def test_tiles_resize_as_torchvision_does(size, tiled):
    x = images(2, 3, *size)
    expected = TF.resize(augment.shuffle_tiles(TF.resize(x, tiled), seeded()), size)
    assert_close(augment.shuffle_tiles(x, seeded()), expected)
    with pytest.raises(ValueError, match="grid"):
        augment.shuffle_tiles(x, seeded(), grid=0)
