import numpy as np
import pytest
import torch
from PIL import Image

from tta_core.downloads import DataError, data_dir
from tta_core.streams import corrupt, imagenet, stream
from tta_core.streams.corruptions import jpeg_round_trip


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_DATA", str(tmp_path))
    return tmp_path


def save_grey(path, level, size):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).save(path, "JPEG")


def levels(batch):
    """Each label, and the grey level of its image."""
    pairs = zip(batch.labels, batch.images, strict=True)
    return {int(label): round(float(image.mean()) * 255) for label, image in pairs}


def test_released_cifar_selects_the_severity(folder):
    (folder / "CIFAR-10-C").mkdir()
    images = np.zeros((15, 32, 32, 3), np.uint8)
    images[..., 0] = 3 * np.arange(15).reshape(-1, 1, 1)
    np.save(folder / "CIFAR-10-C" / "fog.npy", images)
    np.save(folder / "CIFAR-10-C" / "labels.npy", np.tile(np.uint8([7, 8, 9]), 5))
    declared = stream("cifar10-c-released", images=2, severity=3, corruptions="fog")
    [batch] = declared
    assert levels(batch) == {7: 6, 8: 7}
    assert batch.images[:, 1:].max() == 0
    assert declared.describe()["data"] == "released"
    before = declared.open().digest
    np.save(folder / "CIFAR-10-C" / "fog.npy", images + 1)
    assert declared.open().digest != before
    with pytest.raises(ValueError, match="has 3 a severity"):
        list(stream("cifar10-c-released", images=4, corruptions="fog"))


def test_released_imagenet_labels_by_synset_and_leaves_out_source_images(folder):
    fog = folder / "ImageNet-C" / "fog" / "5"
    save_grey(fog / "n15075141" / "ILSVRC2012_val_00000001.JPEG", 10, (224, 224))
    save_grey(fog / "n01443537" / "ILSVRC2012_val_00000002.JPEG", 20, (224, 224))
    save_grey(fog / "n01440764" / imagenet._manifest()[-1]["file"], 30, (224, 224))
    [batch] = stream("imagenet-c-released", images=2, corruptions="fog")
    assert levels(batch) == {999: 10, 1: 20}
    with pytest.raises(ValueError, match="has 2"):
        list(stream("imagenet-c-released", images=3, corruptions="fog"))


def test_the_manifest_selects_from_a_full_imagenet(folder):
    rows = imagenet._manifest()
    assert len({row["file"] for row in rows}) == 1300
    val = folder / "imagenet" / "val"
    save_grey(val / "ILSVRC2012_val_00000001.JPEG", 0, (500, 375))
    save_grey(val / rows[0]["file"], 50, (500, 375))
    save_grey(val / "n0" / rows[1]["file"], 90, (100, 300))
    [batch] = stream("imagenet", images=2)
    assert batch.images.shape == (2, 3, 224, 224)
    assert levels(batch) == {472: 50, 260: 90}
    with pytest.raises(DataError, match=rows[2]["file"]):
        list(stream("imagenet", images=3))


def test_regenerated_imagenet_is_cropped_corrupted_and_saved_as_jpeg(folder):
    path = folder / "imagenet" / "val" / imagenet._manifest()[0]["file"]
    path.parent.mkdir(parents=True)
    Image.fromarray(np.random.RandomState(0).randint(256, size=(227, 227, 3), dtype="u1")).save(
        path
    )
    crop = torch.tensor(np.array(Image.open(path))[2:226, 2:226]).permute(2, 0, 1)[None]
    [batch] = stream("imagenet-c", images=1, corruptions="contrast")
    assert torch.equal(batch.images, jpeg_round_trip(corrupt(crop, "contrast"), 85) / 255)


def test_another_file_does_not_pass_for_cifar(folder):
    (folder / "cifar-10-batches-bin").mkdir()
    (folder / "cifar-10-batches-bin" / "test_batch.bin").write_bytes(bytes(3073))
    with pytest.raises(DataError, match="sha1"):
        list(stream("cifar10", images=1))


@pytest.mark.parametrize(
    ("name", "needs", "count"),
    [("cifar10", "cifar-10-batches-bin", 2000), ("imagenet", "imagenet-val-1300", 300)],
)
def test_real_source_images_are_not_test_images(name, needs, count):
    if not (data_dir() / needs).exists():
        pytest.skip(f"{needs} is not in TTA_DATA")
    declared = stream(name)
    source = [hash(x.numpy().tobytes()) for images, _ in declared.source_batches() for x in images]
    assert len(source) == count
    assert set(source).isdisjoint(hash(x.numpy().tobytes()) for b in declared for x in b.images)


def test_the_real_imagenet_sample_keeps_the_digests_that_records_hold():
    if not (data_dir() / "imagenet-val-1300").exists():
        pytest.skip("imagenet-val-1300 is not in TTA_DATA")
    reader = stream("imagenet").open()
    assert (reader.digest, reader.source.digest) == ("510284987f224492", "14f6633e63d0d533")


def test_real_cifar_trains_on_its_first_training_file():
    if not (data_dir() / "cifar-10-batches-bin").exists():
        pytest.skip("cifar-10-batches-bin is not in TTA_DATA")
    images, labels, domains = stream("cifar10-c", images=1).training_set()
    assert images.shape == (10_000, 3, 32, 32) and domains is None
    assert labels[:5].tolist() == [6, 9, 9, 4, 1]
