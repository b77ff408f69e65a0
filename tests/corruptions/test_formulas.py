"""Each corruption against a plain SciPy, scikit-image or Pillow formula, on the same draws."""

import hashlib
import math
from importlib.resources import files
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats
from skimage import color, data, transform

from tta_core.streams.corruptions import CORRUPTIONS, REVISION, corrupt, jpeg_round_trip
from tta_core.streams.corruptions.constants import arguments
from tta_core.streams.corruptions.draws import Draws

PHOTO = data.astronaut()[20:260:5, 100:340:4]  # (48, 60, 3), like all images in this file
FORMULAS = {}


def formula(function):
    FORMULAS[function.__name__] = function
    return function


def eight_bits(x):
    return np.clip(x + 1e-11, 0, 255).astype(np.uint8)


def enlarge(x, factor):
    def centre(image, height, width):
        top, left = (image.shape[0] - height) // 2, (image.shape[1] - width) // 2
        return image[top : top + height, left : left + width]

    crop = centre(x, *(math.ceil(side / factor) for side in x.shape[:2]))
    return centre(ndimage.zoom(crop, (factor, factor, 1), order=1, mode="nearest"), *x.shape[:2])


def smear(x, degrees, radius, sigma):
    kernel = np.zeros((4 * radius + 1, 4 * radius + 1, 1))
    for i in range(2 * radius + 1):
        row, column = (math.ceil(i * f(math.radians(degrees)) - 0.5) for f in (math.sin, math.cos))
        kernel[2 * radius + row, 2 * radius + column] += math.exp(-(i**2) / (2 * sigma**2))
    return np.round(257 * ndimage.correlate(1.0 * x, kernel / kernel.sum(), mode="nearest")) // 257


def picture(x):
    return Image.fromarray(eight_bits(x).squeeze())


@formula
def defocus_blur(x, uniform, radius, sigma):
    half = max(8, int(radius))
    disc = np.hypot(*np.ogrid[-half : half + 1, -half : half + 1]) <= radius
    disc = ndimage.gaussian_filter(disc / disc.sum(), sigma, mode="mirror", radius=1 + (half > 8))
    return ndimage.correlate(x, disc[..., None], mode="mirror")


@formula
def glass_blur(x, uniform, sigma, reach, rounds):
    x = eight_bits(ndimage.gaussian_filter(x, (sigma, sigma, 0), mode="nearest"))
    for _ in range(rounds):
        down, across = np.floor(uniform(-reach, reach, 2, *x.shape[:2])).astype(int)
        for i in range(x.shape[0] - reach, reach, -1):
            for j in range(x.shape[1] - reach, reach, -1):
                x[i, j] = x[i + down[i, j], j + across[i, j]]
    return ndimage.gaussian_filter(1.0 * x, (sigma, sigma, 0), mode="nearest")


@formula
def motion_blur(x, uniform, radius, sigma):
    return smear(x, uniform(-45, 45), radius, sigma)


@formula
def zoom_blur(x, uniform, count, step):
    factors = np.arange(1, 1 + (count - 0.5) * step, step)
    return np.mean([x, *(enlarge(x, factor) for factor in factors)], 0)


@formula
def snow(x, uniform, mean, spread, zoom, cut, radius, sigma, keep):
    margins = [side - math.ceil(side / zoom) for side in x.shape[:2]]
    field = stats.norm(mean, spread).ppf(uniform(0, 1, *np.subtract(x.shape[:2], margins)))
    field = enlarge(np.pad(field, [(m // 2, m - m // 2) for m in margins])[..., None], zoom)
    flakes = eight_bits(np.where(field < cut, 0, 255 * field))
    flakes = smear(flakes, uniform(-135, -45), radius, sigma)
    grey = x @ [[0.299], [0.587], [0.114]] if x.shape[2] == 3 else x
    return keep * x + (1 - keep) * np.maximum(x, 1.5 * grey + 127.5) + flakes + np.rot90(flakes, 2)


@formula
def frost(x, uniform, keep, amount, shrink):
    which, *corner = uniform(0, 1, 3)
    folder = files("tta_core.streams.corruptions") / "frost"
    photo = Image.open(sorted(folder.glob("frost*"))[int(5 * which)])
    size = [round(side / shrink) for side in photo.size]
    photo = photo.convert("RGB" if x.shape[2] == 3 else "L")
    photo = photo.transform(size, Image.AFFINE, (shrink, 0, 0, 0, shrink, 0), Image.BILINEAR)
    top, left = (corner * np.subtract(size[::-1], x.shape[:2])).astype(int)
    return keep * x + amount * np.atleast_3d(photo)[top:, left:][: x.shape[0], : x.shape[1]]


@formula
def fog(x, uniform, amount, decay, side):
    side = max(side, 64)
    noise, cloud = uniform(-1, 1, side, side), np.zeros((1, 1))
    cross = np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0]]) / 4
    diagonals = np.array([[1, 0, 1], [0, 0, 0], [1, 0, 1]]) / 4
    for level in range(int(math.log2(side))):
        cloud = np.kron(cloud, [[1, 0], [0, 0]])
        step = side // len(cloud)
        odd = (np.indices(cloud.shape) % 2).sum(0)
        for new, neighbours in [(odd == 2, diagonals), (odd == 1, cross)]:
            rough = (100 / decay**level) ** 2 * noise[::step, ::step]
            cloud[new] = (ndimage.correlate(cloud, neighbours, mode="wrap") + rough)[new]
    cloud = ((cloud - cloud.min()) / np.ptp(cloud))[: x.shape[0], : x.shape[1], None]
    return (x + 255 * amount * cloud) * x.max() / (x.max() + 255 * amount)


@formula
def brightness(x, uniform, gain):
    hsv = color.rgb2hsv(x / 255 * np.ones(3))
    return 255 * color.hsv2rgb(np.minimum(hsv + np.array([0, 0, gain]), 1))[..., : x.shape[2]]


@formula
def contrast(x, uniform, factor):
    return (x - x.mean((0, 1))) * factor + x.mean((0, 1))


@formula
def elastic_transform(x, uniform, alpha, sigma, jitter):
    def read(image, positions, mode):
        planes = image.transpose(2, 0, 1)
        return np.dstack(
            [ndimage.map_coordinates(p, positions, order=1, mode=mode) for p in planes]
        )

    anchors = np.array([(40, 46), (8, 46), (8, 14)])
    forward = transform.estimate_transform(
        "affine", anchors, anchors + uniform(-jitter, jitter, 3, 2)
    )
    grid = np.indices(x.shape[:2])
    warped = read(x, forward.inverse(grid.reshape(2, -1).T).T.reshape(grid.shape), "mirror")
    field = ndimage.gaussian_filter(uniform(-1, 1, *grid.shape), (0, sigma, sigma), truncate=3)
    return read(warped, grid + alpha * field, "reflect")


@formula
def pixelate(x, uniform, scale):
    image = picture(x)
    small = image.resize([int(side * scale) for side in image.size], Image.BOX)
    return np.atleast_3d(small.resize(image.size, Image.BOX))


@formula
def jpeg_compression(x, uniform, quality):
    file = BytesIO()
    picture(x).save(file, "JPEG", quality=quality)
    return np.atleast_3d(Image.open(file))


@pytest.mark.parametrize("constants", ["cifar", "imagenet"])
@pytest.mark.parametrize(("severity", "channels"), [(1, 3), (2, 3), (3, 1), (4, 3), (5, 3)])
@pytest.mark.parametrize("name", CORRUPTIONS[3:])
def test_pixels_match_the_formula(name, severity, channels, constants):
    x = PHOTO[..., :channels]
    draws = Draws(f"0/{name}/{severity}", np.zeros(1, np.uint64))
    values = arguments(name, severity, constants)
    expected = FORMULAS[name](1.0 * x, lambda *args: draws.uniform(*args)[0], *values)
    out = corrupt(x.transpose(2, 0, 1)[None], name, severity, constants=constants)
    out = out[0].transpose(1, 2, 0)
    # Only a value within rounding error of a whole number may be truncated to either side.
    slack = 0 if name in ("motion_blur", "pixelate", "jpeg_compression") else 2e-3
    assert ((eight_bits(expected - slack) <= out) & (out <= eight_bits(expected + slack))).all()


@pytest.mark.parametrize("constants", ["cifar", "imagenet"])
@pytest.mark.parametrize("severity", [1, 5])
@pytest.mark.parametrize("name", CORRUPTIONS[:3])
def test_noise_has_the_distribution_of_a_direct_simulation(name, severity, constants):
    (strength,), rng = arguments(name, severity, constants), np.random.default_rng(0)
    for level in (0, 40, 128, 255):
        x = np.full((2, 3, 100, 100), level, np.uint8)
        if name == "gaussian_noise":
            simulated = rng.normal(x, 255 * strength)
        elif name == "shot_noise":
            simulated = 255 * rng.poisson(x / 255 * strength) / strength
        else:
            simulated = np.where(rng.random(x.shape) < strength, rng.choice([0, 255], x.shape), x)
        out = corrupt(x, name, severity, constants=constants)
        assert stats.ks_2samp(out.ravel(), eight_bits(simulated).ravel()).statistic < 0.012


def test_draws_are_uniform_and_unrelated_across_places_ids_and_calls():
    draws = Draws("label", np.arange(300, dtype=np.uint64))
    first, second = draws.uniform(0, 1, 300), draws.uniform(0, 1, 300)
    assert stats.kstest(first.ravel(), "uniform").pvalue > 1e-3
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(first, 1, (0, 1))):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.015


@pytest.mark.parametrize("channels", [1, 3])
def test_jpeg_round_trip_equals_saving_and_opening(channels):
    x = PHOTO[:45, :, :channels]
    out = jpeg_round_trip(x.transpose(2, 0, 1)[None], 85)[0].transpose(1, 2, 0)
    assert np.array_equal(out, jpeg_compression(x, None, 85))


@pytest.mark.parametrize("name", ["glass_blur", "motion_blur", "zoom_blur", "elastic_transform"])
def test_truncation_does_not_darken_flat_images(name):
    x = np.broadcast_to(np.arange(256, dtype=np.uint8)[:, None, None, None], (256, 1, 16, 16))
    assert np.array_equal(corrupt(x, name), x)


def test_changed_random_numbers_need_a_new_revision():
    noise = corrupt(np.full((2, 3, 16, 16), 128, np.uint8), "gaussian_noise")
    assert (REVISION, hashlib.sha256(noise).hexdigest()[:12]) == (1, "880e99e7c4fb")
