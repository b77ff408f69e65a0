import sys

import pytest
import torch

from tta_core.digits import load_digits
from tta_core.downloads import data_dir
from tta_core.streams import stream
from tta_core.zoo import MODELS, load_model


@torch.no_grad()
def accuracy(model, batches):
    return float(torch.cat([model(x).argmax(1) == y for x, y, _ in batches]).double().mean())


@pytest.mark.parametrize("name", [*MODELS, "timm/resnet18.a1_in1k"])
def test_random_weights_need_no_files_and_no_global_generator(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_DATA", str(tmp_path))
    monkeypatch.setitem(sys.modules, "pooch", None)
    before = torch.get_rng_state()
    model = load_model(name, pretrained=False)
    assert torch.equal(before, torch.get_rng_state())
    assert list(tmp_path.iterdir()) == []
    assert model.name == name
    assert not any(module.training for module in model.modules())
    x = torch.ones(1, *model.input_size)
    assert model(x).shape == (1, len(model.class_names))
    assert torch.equal(torch.fx.symbolic_trace(model)(x), model(x))


def test_timm_preprocessing_is_the_checkpoints_own():
    model = load_model("vit_tiny_patch16_384.augreg_in21k_ft_in1k", pretrained=False)
    assert model.input_size == (3, 384, 384)
    assert model.mean.flatten().tolist() == model.std.flatten().tolist() == [0.5] * 3
    assert model.class_names[1] == "goldfish"


def test_an_unknown_name_says_where_to_look():
    with pytest.raises(ValueError, match=r"'cifar10-resnet21'.*timm.list_models"):
        load_model("cifar10-resnet21")


def test_digits_training_repeats_in_any_mode_and_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_DATA", str(tmp_path / "first"))
    first = load_model("digits-cnn")
    assert accuracy(first, stream("digits")) > 0.93
    monkeypatch.setenv("TTA_DATA", str(tmp_path / "second"))
    with torch.random.fork_rng(devices=[]), torch.inference_mode():
        torch.manual_seed(7)
        second = load_model("digits-cnn")
    monkeypatch.delattr("tta_core.zoo.digits._train")
    for other in (second, load_model("digits-cnn")):
        torch.testing.assert_close(other.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_the_digit_splits_are_balanced_and_disjoint():
    (train, _), (test, labels) = load_digits("train"), load_digits("test")
    assert labels[:100].bincount().tolist() == [10] * 10
    assert {x.numpy().tobytes() for x in train}.isdisjoint(x.numpy().tobytes() for x in test)


def test_resnet20_has_its_known_accuracy():
    if not all((data_dir() / f).exists() for f in ("cifar10-resnets", "cifar-10-batches-bin")):
        pytest.skip("CIFAR-10 and its weights are not in TTA_DATA")
    measured = accuracy(load_model("cifar10-resnet20"), stream("cifar10"))
    assert measured == pytest.approx(0.9173, abs=3e-4)
