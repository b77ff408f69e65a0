"""A method copes with other models, small batches, broken images and any number of classes."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from tta_core.conformance.models import KINDS
from tta_core.conformance.trial import Trial, base, check, require, run
from tta_core.method import REGISTRY


@check
def serves_every_norm_layer_and_batch_size(trial: Trial) -> None:
    for kind in KINDS:
        lacks = {"batch_norm": "BatchNorm" not in kind, "norm": kind == "no norm layer"}
        lacks |= dict.fromkeys(["images", "pixels"], len(KINDS[kind][1]) != 3)
        lacks["tokens"] = kind != "transformer"
        lacks["maps"] = lacks["images"] or kind == "transformer"
        if any(lacks.get(need) for need in trial.card.needs):
            _require_helpful_refusal(trial, kind)
            continue
        first, second, third = trial.batches(3, kind=kind)
        for batches in ([first, second, third[:5], third[5:6]], first[:3].split(1)):
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".* from a batch of one.*SlidingWindow")
                logits = run(trial.adapter(kind=kind), batches)
            require(logits.shape == (sum(map(len, batches)), 10), f"wrong shape with {kind}")
            require(logits.isfinite().all(), f"the logits are not finite with {kind}")


def _require_helpful_refusal(trial: Trial, kind: str) -> None:
    try:
        run(trial.adapter(kind=kind), trial.batches(1, kind=kind))
    except ValueError as error:
        require(any(repr(name) in str(error) for name in REGISTRY), "it names no alternative")
    else:
        raise AssertionError(f"it accepts a model with {kind}, against its card")


@check
def a_broken_image_spoils_nothing(trial: Trial) -> None:
    first, second, third = trial.batches(3)
    broken = second.clone()
    broken[0, 1, 2, 3], broken[1, 0, 0, 0] = torch.nan, torch.inf
    tta, unharmed = trial.adapter(), trial.adapter()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        logits = run(tta, [first, broken[:2], broken, third])
    require(sum("NaN" in str(w.message) for w in caught) == 2, "there is no warning")
    require(logits[32:36].isnan().all(), "a broken image gets a prediction")
    expected = run(unharmed, [first, second[2:], third])
    require(trial.same(torch.cat([logits[:32], logits[36:]]), expected), "other images suffer")
    require(trial.same_tensors(tta.state_dict(), unharmed.state_dict()), "the state suffers")


@check
def an_empty_reliable_set_takes_no_step(trial: Trial) -> None:
    if trial.card.filters:
        tta, batches = trial.adapter(), trial.batches(3)
        run(tta, batches)
        before = tta.state.snapshot("adapted")
        tta(torch.zeros_like(batches[0]))  # on which the model is as unsure as can be
        require(trial.same_tensors(before, tta.state.snapshot("adapted")), "the state moved")


@check
def filters_keep_some_samples_but_not_all(trial: Trial) -> None:
    """A sample was kept if a gradient reaches its logits."""
    kept: list[Tensor] = []

    def watch(layer: nn.Module, inputs: Any, logits: Tensor) -> None:
        if logits.requires_grad:
            logits.register_hook(lambda gradient: kept.append(gradient.ne(0).any(1)))

    for classes in (2, 10, 1000) if trial.card.filters else ():
        model = trial.model(classes=classes)
        base(model).get_submodule("head").register_forward_hook(watch)
        tta, batches = trial.adapter(model, cuda_graph=False), trial.batches(8)
        run(tta, batches[:4])
        kept.clear()
        run(tta, batches[4:])
        share = torch.cat(kept).float().mean().item() if kept else 0
        require(0.02 < share < 0.98, f"it keeps {share:.0%} of the samples at {classes} classes")


@check
def learns_and_does_not_reset_in_a_loop(trial: Trial) -> None:
    learns = trial.card.update == "iterative" and not trial.card.episodic
    for classes in (2, 10, 1000) if learns else ():
        for sharpness in (1, 4):  # a very confident model must not look like a collapsed one
            model = trial.model(classes=classes)
            base(model).get_parameter("head.weight").data *= sharpness
            tta, at_source = trial.adapter(model), 0
            for x in trial.batches(10):
                tta(x)
                at_source += tta.weights.theta.equal(tta.weights.source)
            require(at_source <= 2, f"at {classes} classes, {at_source} of 10 steps end at θ₀")


@check
def an_episodic_method_keeps_nothing(trial: Trial) -> None:
    if trial.card.episodic:
        one, other, x = trial.batches(3)
        outputs = [run(trial.adapter(), [earlier, x])[len(x) :] for earlier in (one, other)]
        require(trial.same(*outputs), "an earlier batch changes a later prediction")


@check
def runs_in_bfloat16(trial: Trial) -> None:
    tta, (x, *batches) = trial.adapter(precision="bf16"), trial.batches(3)
    logits, exact = tta(x), trial.adapter(precision="fp32")(x)
    agreement = (logits.argmax(1) == exact.argmax(1)).float().mean()
    require(logits.dtype == torch.float32, "the logits are not float32")
    require(agreement > 0.85, f"only {agreement:.0%} of the predictions agree with float32")
    require(run(tta, batches).isfinite().all(), "the logits are not finite")
    require(all(t.dtype != torch.bfloat16 for t in tta.state_dict().values()), "state in bfloat16")
