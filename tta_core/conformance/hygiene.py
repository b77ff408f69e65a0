"""A method keeps to itself, and can be replayed, saved and exported."""

import copy
import random
import tempfile
from typing import Any

import numpy as np
import safetensors.torch
import torch

from tta_core.conformance import models
from tta_core.conformance.trial import Trial, base, check, require, run
from tta_core.methods import adapt


@check
def leaves_the_model_and_the_input_alone(trial: Trial) -> None:
    model = trial.model().train()
    base(model).get_submodule("stem").eval().requires_grad_(False)

    def settings() -> list[Any]:
        modes = [(m.training, list(vars(m)), len(m._forward_hooks)) for m in model.modules()]
        return [modes, [(p.requires_grad, p.grad, p.stride()) for p in model.parameters()]]

    weights, before, batches = copy.deepcopy(model.state_dict()), settings(), trial.batches(3)
    tta = trial.adapter(model)
    run(tta, batches)
    require(all(map(torch.equal, weights.values(), model.state_dict().values())), "weights changed")
    require(settings() == before, "the model's modes, hooks or gradients changed")
    require(all(map(torch.equal, batches, trial.batches(3))), "the input changed")


@check
def keeps_dropout_and_stochastic_depth_off(trial: Trial) -> None:
    without = trial.model().train()
    for layer in without.modules():
        if hasattr(layer, "p"):
            layer.p = 0.0  # type: ignore[assignment]
    outputs = [run(trial.adapter(m), trial.batches(3)) for m in (trial.model().train(), without)]
    require(trial.same(*outputs), "the dropout rate changes the predictions")


@check
def neither_reads_nor_moves_global_random_state(trial: Trial) -> None:
    def global_state() -> list[Any]:
        gpu = torch.cuda.get_rng_state(trial.device).tolist() if on_gpu else None
        return [torch.get_rng_state().tolist(), gpu, repr(np.random.get_state()), random.getstate()]

    on_gpu, outputs = trial.device.type == "cuda", []
    seed_torch = torch.manual_seed if on_gpu else torch.default_generator.manual_seed
    callers_own = np.random.get_state(), random.getstate()
    with torch.random.fork_rng(devices=None if on_gpu else []):
        try:
            for seed in (1, 2):
                for set_seed in (seed_torch, np.random.seed, random.seed):
                    set_seed(seed)
                before = global_state()
                outputs.append(run(trial.adapter(), trial.batches(3)))
                require(global_state() == before, "a global generator moved; use self.generator()")
        finally:
            np.random.set_state(callers_own[0])
            random.setstate(callers_own[1])
    require(trial.same(*outputs), "the global seed changes the predictions")


@check
def reset_replays_exactly(trial: Trial) -> None:
    tta, batches = trial.adapter(), trial.batches(5)
    first = run(tta, batches)
    tta.reset()
    require(trial.same(first, run(tta, batches)), "something that changes is not in self.state")


@check
def a_saved_state_continues_exactly(trial: Trial) -> None:
    tta, batches = trial.adapter(), trial.batches(6)
    run(tta, batches[:3])
    saved, twin = tta.state_dict(), copy.deepcopy(tta)
    expected = run(tta, batches[3:])
    resumed = trial.adapter()
    resumed.load_state_dict(safetensors.torch.load(safetensors.torch.save(saved)))
    tta.load_state_dict(saved)
    for who, adapter in {"a new adapter": resumed, "a copy": twin, "the same adapter": tta}.items():
        require(trial.same(expected, run(adapter, batches[3:])), f"{who} continues differently")


@check
def export_predicts_the_same(trial: Trial) -> None:
    model = trial.model()
    tta, (*batches, x) = trial.adapter(model), trial.batches(6)
    run(tta, batches)
    if hasattr(tta, "stepper"):
        # With several steps a batch, the weights that predict exist neither before nor after it.
        tta.stepper.lr = 0.0
    if tta.no_export:
        try:
            tta.export(calibrate=[x])
        except ValueError:
            return
        raise AssertionError("the card says that it cannot be exported, but export() succeeds")
    before, logits, after = tta.export(calibrate=[x]), tta(x), tta.export(calibrate=[x])
    require(type(before) is type(model), "the export is of another class")
    require(not any("forward" in vars(m) for m in before.modules()), "the export is still rewired")
    # A method predicts either before or after its update.
    gaps = [
        (plain(x.clone()) - logits).abs().max() / logits.abs().max() for plain in (before, after)
    ]
    require(min(gaps) < (1e-4 if trial.device.type == "cpu" else 1e-2), "the export differs")


@check
def ignores_the_callers_gradient_mode(trial: Trial) -> None:
    expected = run(trial.adapter(), trial.batches(3))
    require(not expected.requires_grad, "the logits keep their autograd graph")
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            tta = trial.adapter()
            outputs = run(tta, trial.batches(3))
            tta.reset()
        require(trial.same(expected, outputs), f"it adapts differently under {mode.__name__}")
        require(trial.same(expected, run(tta, trial.batches(3))), f"{mode.__name__} left a mark")


@check
def never_sees_labels_or_the_future(trial: Trial) -> None:
    tta, batches = trial.adapter(), trial.batches(4)
    try:
        tta((batches[0], torch.zeros(32)))  # type: ignore[arg-type]
    except TypeError:
        pass
    else:
        raise AssertionError("it accepts a batch with labels")
    early = [tta(x) for x in batches[:2]]
    kept = torch.cat(early)
    run(tta, batches[2:])
    require(kept.equal(torch.cat(early)), "later batches overwrite earlier predictions")


@check
def a_frozen_method_predicts_the_same_from_a_cache(trial: Trial) -> None:
    if trial.card.frozen:
        expected = run(trial.adapter(), trial.batches(2, 8)).softmax(1)
        with tempfile.TemporaryDirectory() as folder:
            run(adapt(trial.model(), "source", cache=folder), trial.batches(2, 8)[:1])
            for _ in ("half warm", "warm"):
                tta = trial.adapter(cache=folder, cuda_graph=False)
                found = run(tta, trial.batches(2, 8)).softmax(1)
                require(torch.allclose(found, expected, atol=1e-3), "its encoder is not frozen")


@check
def a_static_step_reads_nothing_back(trial: Trial) -> None:
    """The meta device holds no values, so any .item(), branch or boolean index fails there."""
    if trial.card.static:
        tta = trial.adapter(trial.model().to("meta"), check=False, cuda_graph=False)
        logits = run(tta, models.batches(2))
        require(logits.is_meta and logits.shape == (64, 10), "the logits have the wrong shape")
