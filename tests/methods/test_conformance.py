"""Every registered method passes every check, and every check catches the fault it is for."""

import random
from dataclasses import replace

import pytest
import torch
from quick import trial

from tta_core import Card, Method, list_methods
from tta_core.conformance import CHECKS, Trial, check_method
from tta_core.method import get_method
from tta_core.methods import cards
from tta_core.methods.model.eata import ETA
from tta_core.methods.model.tent import Tent
from tta_core.network import norm_affine
from tta_core.parts.losses import entropy


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", list_methods())
def test_method_conforms(name, check):
    CHECKS[check](trial(name))


@pytest.mark.parametrize("name", ["source", "alpha_bn", "eata", "sar", "rotta", "iabn", "rmt"])
def test_the_fused_kernels_conform_too(name, fuse_everything):
    check_method(name)


def test_exemptions_are_pinned():
    table = cards().set_index("name")
    assert set(table.index[table.no_export != ""]) == {
        *("adanpc", "cotta", "iabn", "lame", "memo", "note", "rmt", "ttaug"),
        *("c_tpt", "dda", "dpe", "energy", "foa", "metanorm", "mt3", "single_sample"),
        *("style_shift", "tda", "tpt", "vte", "zero"),
    }
    assert set(table.index[~table.static]) == {
        *("adacontrast", "adanpc", "cmf", "cotta", "deyo", "dua", "gtta", "memo", "note"),
        *("petta", "rmt", "roid", "rotta", "santa", "ttaug"),
        *("c_tpt", "dda", "foa", "mt3", "tpt", "ttt", "ttt_plus_plus", "vte", "zero"),
    }
    assert set(table.index[table.episodic]) == {
        *("c_tpt", "dda", "energy", "iabn", "memo", "metanorm", "mt3", "single_sample"),
        *("style_shift", "tpt", "ttaug", "vte", "zero"),
    }
    assert set(table.index[table.filters]) == {
        *("deyo", "eata", "eta", "pseudo_label", "rdumb", "sar")
    }


def test_a_users_method_with_randomness_and_memory_conforms():
    class Noisy(Method):
        card = Card(name="noisy", needs=("norm",))
        noise: float = 0.01

        def setup(self):
            self.learn(norm_affine(self.net))
            self.total = self.state.zeros("total", self.classes)

        def step(self, x):
            noise = torch.randn(x.shape, generator=self.generator()).to(x)
            self.descend(entropy(self.net(x + self.noise * noise)).mean())
            logits = self.net(x)
            self.total += logits.detach().sum(0)
            return logits

    check_method(Noisy, noise=0.02)


class WritesToTheModel(Tent):
    def __init__(self, model, **options):
        super().__init__(model.eval(), **options)


class WritesToTheInput(Tent):
    def step(self, x):
        return super().step(x.clamp_(0.2, 0.8))


class TrainMode(Tent):
    def step(self, x):
        self.net.model.train()
        return super().step(x)


class GlobalNoise(Tent):
    def step(self, x):
        return super().step(x + random.random())


class HiddenCounter(Tent):
    seen = 0

    def step(self, x):
        self.seen += 1
        return super().step(x) * self.seen


class NeedsGradMode(Tent):
    def __call__(self, x):
        return super().__call__(x) * (1 + torch.is_grad_enabled())


class ReusesItsOutput(Tent):
    def setup(self):
        super().setup()
        self.output = self.state.zeros("output", 32, 10)

    def step(self, x):
        return self.output.copy_(super().step(x).detach())


class Branches(Tent):
    def step(self, x):
        return super().step(x if x.mean() > 0 else -x)


class DividesByTheSpread(Tent):
    def step(self, x):
        logits = super().step(x)
        return logits / (logits.amax(0) - logits.amin(0))


class Unchecked(Tent):
    def __init__(self, model, **options):
        super().__init__(model, check=False, **options)


class StepsOnAnEmptySet(ETA):
    def descend(self, loss, when=None):
        super().descend(loss)


class Remembers(Tent, register=False):
    card = replace(Tent.card, name="remembers", episodic=True)


class ClaimsToBeFrozen(get_method("batch_norm"), register=False):
    card = replace(get_method("batch_norm").card, name="claims", frozen=True)


class KeepsHalfState(Tent):
    def setup(self):
        super().setup()
        self.state.adapted("half", torch.zeros(1, dtype=torch.bfloat16))


@pytest.mark.parametrize(
    ("method", "options", "check"),
    [
        (WritesToTheModel, {}, "leaves_the_model_and_the_input_alone"),
        (WritesToTheInput, {}, "leaves_the_model_and_the_input_alone"),
        (TrainMode, {}, "keeps_dropout_and_stochastic_depth_off"),
        (GlobalNoise, {}, "neither_reads_nor_moves_global_random_state"),
        (HiddenCounter, {}, "reset_replays_exactly"),
        (HiddenCounter, {}, "a_saved_state_continues_exactly"),
        (HiddenCounter, {}, "export_predicts_the_same"),
        (NeedsGradMode, {}, "ignores_the_callers_gradient_mode"),
        (ReusesItsOutput, {}, "never_sees_labels_or_the_future"),
        (DividesByTheSpread, {}, "serves_every_norm_layer_and_batch_size"),
        (Unchecked, {}, "a_broken_image_spoils_nothing"),
        (StepsOnAnEmptySet, {}, "an_empty_reliable_set_takes_no_step"),
        (ETA, {"redundancy": 0.05}, "filters_keep_some_samples_but_not_all"),
        (get_method("sar"), {"recovery_threshold": 0.2}, "learns_and_does_not_reset_in_a_loop"),
        (Remembers, {}, "an_episodic_method_keeps_nothing"),
        (ClaimsToBeFrozen, {}, "a_frozen_method_predicts_the_same_from_a_cache"),
        (KeepsHalfState, {}, "runs_in_bfloat16"),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_fault_is_caught(method, options, check):
    with pytest.raises(AssertionError):
        CHECKS[check](Trial(method, options=options))


def test_failures_are_listed_by_name():
    with pytest.raises(AssertionError, match=r"fails 1 of \d+ checks:\n- a_static_step"):
        check_method(Branches)

    class Declared(Branches):
        card = replace(Tent.card, name="declared", static=False)

    check_method(Declared)
