"""Our methods against outputs recorded from the reference implementations."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tta_core import adapt, list_methods
from tta_core.method import get_method

TRACES = Path(__file__).parents[1] / "traces"
ALL_CASES = json.loads((TRACES / "cases.json").read_text())
CASES = [case for case in ALL_CASES if case["network"]]


def network(kind):
    layers = []
    for before, after, stride in ((3, 8, 1), (8, 16, 2), (16, 32, 2)):
        norm = nn.BatchNorm2d(after) if kind == "bn" else nn.GroupNorm(4, after)
        layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), norm, nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))
    weights = np.load(TRACES / "networks.npz")
    model.load_state_dict({k: torch.tensor(weights[f"{kind}/{k}"]) for k in model.state_dict()})
    return model.eval()


def replay_error(case, dtype, **settings):
    inputs = np.load(TRACES / "inputs.npz")
    stream, source = (torch.tensor(inputs[name]).to(dtype) / 255 for name in ("stream", "source"))
    if case["uses_source"]:
        settings["source"] = list(source)
    tta = adapt(network(case["network"]).to(dtype), case["method"], **case["options"], **settings)
    outputs = torch.stack([tta(x) for x in stream])
    if case["output"] == "probabilities":
        outputs = outputs.softmax(-1)
    return (outputs - torch.tensor(np.load(TRACES / "logits.npz")[case["case"]])).abs()


each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])


@each_case
@pytest.mark.parametrize("fast", [True, False])
def test_float64_matches_the_reference(case, fast):
    assert replay_error(case, torch.float64, fast=fast).max() < 1e-5


@each_case
def test_float32_through_the_fused_kernels_stays_close(case, fuse_everything):
    error = replay_error(case, torch.float32)
    assert error[0].max() < 2e-4
    assert error.median() < 1e-3
    assert error.max() < 5e-2


@pytest.mark.parametrize("batch_size", [1, 7])
def test_tda_matches_the_reference(batch_size):
    (case,) = (case for case in ALL_CASES if case["method"] == "tda")
    trace = {name: torch.tensor(array) for name, array in np.load(TRACES / "tda.npz").items()}
    model = nn.Linear(24, 10, bias=False).double()
    model.weight.data = trace["text"]
    tta = adapt(model, "tda", **case["options"])
    outputs = torch.cat([tta(x) for x in trace["features"].split(batch_size)])
    assert (outputs - trace["logits"]).abs().max() < 1e-5


def test_cards_that_claim_reference_outputs_have_a_trace():
    claimed = {
        name for name in list_methods() if get_method(name).card.verified == "reference outputs"
    }
    assert claimed == {case["method"] for case in ALL_CASES}
