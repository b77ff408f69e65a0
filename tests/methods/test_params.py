"""`params=` chooses what learns."""

import pytest
import torch
from torch import nn

from tta_core import adapt
from tta_core.conformance.models import batches, classifier
from tta_core.conformance.trial import run

X = batches(2)


def moved(method, kind="GroupNorm", **options):
    """The layers whose weights differ after two batches."""
    model = classifier(kind)
    tta = adapt(model, method, **options)
    run(tta, X)
    pairs = zip(model.named_parameters(), tta.export().parameters(), strict=True)
    return {name.rpartition(".")[0] for (name, old), new in pairs if not torch.equal(old, new)}


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (None, {"stem.1", "block.1"}),
        ("all", {"stem.0", "stem.1", "block.0", "block.1", "neck.0", "head"}),
        ("encoder", {"stem.0", "stem.1", "block.0", "block.1", "neck.0"}),
        ("block", {"block.0", "block.1"}),
        (0, {"stem.0", "stem.1"}),
        (["head", "norm", "stem.1"], {"stem.1", "block.1", "head"}),
    ],
)
def test_only_the_chosen_layers_move(params, expected):
    assert moved("tent", params=params) == expected


def test_a_method_that_trains_everything_can_be_narrowed():
    assert moved("adacontrast", params="norm") == {"stem.1", "block.1"}


def test_a_model_without_norm_layers_can_learn_other_weights():
    assert moved("tent", "no norm layer", params="stem") == {"stem.0"}


def test_a_name_is_found_inside_a_wrapper():
    tta = adapt(nn.Sequential(nn.Identity(), classifier()), "tent", params="neck")
    tta(X[0])
    assert len(tta.weights.theta) == sum(p.numel() for p in classifier().neck.parameters())


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("layer1", "no layer 'layer1'. Its outermost: stem, block"),
        ("0", "could mean 'stem.0' or 'block.0'"),
        (5, "stage 5; the model has 2"),
        ([], "selects no parameter"),
        ("stem.2", "selects no parameter"),
        (1.5, "params must be"),
    ],
)
def test_a_bad_choice_is_named(params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        adapt(classifier(), "tent", params=params)(X[0])
