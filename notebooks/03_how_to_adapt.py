# %% [markdown]
# # How to adapt
#
# You have picked a method. Now the deployment has its say. Images may come by the hundred or one
# at a time. There may be time for ten gradient steps, or for none. Yesterday's images may be a
# fine guide to today's, or may belong to another customer. **How much should a method do with each
# batch, and how much should it remember?**
#
# This notebook follows the survey's section 5, and turns three dials: memory, step size and batch
# size.

# %%
import copy

import pandas as pd
import torch
from torch import nn

from tta_core import adapt, evaluate, load_model, option, report, stream, survey
from tta_core.evaluation import summarize
from tta_core.methods import cards
from tta_core.methods.model.tent import Tent

report.use_theme()
FAMILY = cards().set_index("name")["family"].to_dict()
SEEDS = report.sized(3, small=1)
IMAGES = report.sized(400, small=50)  # of each corruption
CORRUPTIONS = ["impulse_noise", "glass_blur", "fog", "contrast"]  # noise, blur, weather, digital

# %% [markdown]
# ## Two questions for every method
#
# *How does it update?* An **iterative** method optimises something, step by step. An
# **on-the-fly** method gets there within one forward pass.
#
# *What data does it use?* A **sample-wise** method sees one input and a **batch-wise** method one
# batch, and both then forget it. An **online** method carries what it learned into the next batch,
# trusting the domain to stay put. A **dynamic** method carries it too, but expects the domain to
# change.

# %%
both = pd.concat([survey.counts("update").T, survey.counts("inference_data").T]).fillna(0)
report.show(
    report.plot_counts(both),
    "strategies",
    "literature",
    "Papers by update strategy (top two bars) and by inference data (the rest)",
)
report.show(survey.table(3), "survey-table-3", "literature", "Survey Table 3: how to adapt")

# %% [markdown]
# The family nearly settles the first question: model methods iterate, and inference and
# normalization methods do not. "Unplaced" papers are cited without a word on what they adapt, and
# a question mark flags a doubtful placement.
#
# ## To remember or to forget
#
# Here is Tent with both choices exposed. An *episodic* run starts afresh on every batch; an online
# run does not. The two differ by one `if`.

# %%
model = load_model("digits-cnn")


def tent(model, inputs, steps, episodic):
    learner = None
    for x in inputs:
        if episodic or learner is None:
            learner = copy.deepcopy(model).train()
            norms = [layer for layer in learner.modules() if isinstance(layer, nn.BatchNorm2d)]
            optimizer = torch.optim.Adam([p for layer in norms for p in layer.parameters()], 1e-3)
        for _ in range(steps):
            logits = learner(x)
            optimizer.zero_grad()
            (-(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()).backward()
            optimizer.step()
        yield logits.detach()  # from before the last step


# %% [markdown]
# The library's Tent is online and has a `steps` option. Its `state` holds everything that changes,
# the optimiser's moments included, so the episodic variant only has to restore that first.


# %%
class EpisodicTent(Tent):
    inner_steps: int = option(1)

    def step(self, x):
        self.state.restore()
        for _ in range(self.inner_steps):
            logits = super().step(x)
        return logits


inputs = [x for x, _, _ in stream("digits-c", images=150, corruptions="fog", batch_size=50)]


def assert_same(tta, by_hand):
    library = torch.cat([tta(x) for x in inputs])
    torch.testing.assert_close(library, torch.cat(list(by_hand)), atol=5e-3, rtol=0)


assert_same(adapt(model, "tent", steps=3), tent(model, inputs, steps=3, episodic=False))
assert_same(adapt(model, EpisodicTent, inner_steps=3), tent(model, inputs, steps=3, episodic=True))
assert_same(adapt(model, "batch_norm"), tent(model, inputs, steps=1, episodic=True))

# %% [markdown]
# Look at the last line. Tent answers *before* its step, so with one step and no memory the
# gradient is computed and thrown away. What remains is `batch_norm`, at a higher price. Whenever
# you meet an episodic result, ask which forward pass was scored.
#
# Now we give both variants more steps. The learning rate is ten times the default, to let a short
# stream show what a long one would.


# %%
def run(methods, images=IMAGES, batch_size=50):
    shifted = stream("digits-c", images=images, corruptions=CORRUPTIONS, batch_size=batch_size)
    return summarize(evaluate(model, methods, shifted, seeds=SEEDS, precision="fp32"))


def errors(summary, dial):
    return summary.pivot(index=dial, columns="method", values="error")


memory = pd.concat(
    run(
        {
            "online": ("tent", {"lr": 1e-2, "steps": steps}),
            "episodic": (EpisodicTent, {"lr": 1e-2, "inner_steps": steps}),
        }
    ).assign(steps=steps)
    for steps in report.sized([1, 2, 4, 8], small=[1, 2])
)
report.show(
    report.plot_curves(
        memory.query("method != 'source'"), "steps", {"online": "model", "episodic": "model"}
    ),
    "steps",
    "live",
    "Tent with and without memory, by steps a batch (95 % intervals over seeds)",
)

if report.full_size():
    table = errors(memory, "steps")
    assert table.loc[1, "online"] < table.loc[2, "episodic"]
    assert table.loc[8, "episodic"] < table.loc[1, "episodic"]
    online = memory.query("method == 'online'").set_index("steps")
    assert (online["high"] - online["low"]).idxmax() > 1

# %% [markdown]
# With one step a batch, the online learner beats an episodic one that works twice as hard: its
# steps add up, while the episodic one relearns the same lesson on every batch. Extra steps help
# the episodic learner a little, at a forward and a backward pass each. Memory is the cheap way to
# take many steps. But watch the online band as the steps multiply: a learner that keeps everything
# depends more and more on the order in which things happened to arrive.
#
# ## How far to step
#
# Memory keeps mistakes as well. Entropy is lowest when the model is sure of everything, right or
# wrong, and no label will ever tell it that it has gone too far. ETA [237] guards against that by
# learning only from confident predictions that are unlike its recent ones.

# %%
rates = pd.concat(
    run(
        {"batch_norm": "batch_norm"} | {name: (name, {"lr": lr}) for name in ("tent", "eta")}
    ).assign(learning_rate=lr)
    for lr in report.sized([0.001, 0.01, 0.1, 1.0], small=[0.001])
)
report.show(
    report.plot_curves(rates, "learning_rate", FAMILY),
    "learning-rate",
    "live",
    "Tiny steps do nothing and huge ones ruin the model (95 % intervals over seeds)",
)

if report.full_size():
    table = errors(rates, "learning_rate")
    for name in ("tent", "eta"):
        assert abs(table.loc[0.001, name] - table.loc[0.001, "batch_norm"]) < 0.02
        assert table[name].min() < table["batch_norm"].min()
        assert table.loc[1.0, name] > table.loc[1.0, "source"]

# %% [markdown]
# On the left both methods are `batch_norm` in disguise. In the middle they beat it. On the right
# they are worse than never adapting, filter or no filter. It is tempting to read off the best
# rate, but we drew this curve with labels, and a deployed model has none. That is why defaults
# sit on the cautious side.
#
# ## How many images at once
#
# Batch statistics are estimates, and a small batch gives poor ones. `alpha_bn` [359] hedges by
# blending a tenth of the batch's statistics into the stored ones. Every point below uses the same
# images.

# %%
sizes = pd.concat(
    run(["batch_norm", "alpha_bn", "tent"], report.sized(64, small=4), size).assign(batch_size=size)
    for size in report.sized([1, 2, 4, 16, 64], small=[1, 4])
)
report.show(
    report.plot_curves(sizes, "batch_size", FAMILY),
    "batch-size",
    "live",
    "Batch statistics need a batch (95 % intervals over seeds)",
)

if report.full_size():
    table = errors(sizes, "batch_size")
    assert table.loc[1, ["batch_norm", "tent"]].min() > table.loc[1, "source"]
    assert (table["alpha_bn"] < table["source"]).all()
    assert table.loc[64, "batch_norm"] < table.loc[64, "alpha_bn"]

# %% [markdown]
# With one image, `batch_norm` and `tent` are worse than doing nothing: whatever sets this digit
# apart from the others is taken for a shift and normalised away. `alpha_bn` never does harm here,
# and never gains as much as the others do from a large batch. Which method is best depends on a
# number that the deployment chooses for you.
#
# ## What this does not show
#
# - The case for forgetting. Our stream is short and changes only three times. Over hours, or with
#   one hostile batch, an online learner can drift for good, while an episodic one starts clean.
# - Settings to copy. These sweeps are scored on the test stream, so they measure sensitivity.
#   To tune, use corruptions that you will not report.
# - The cost in time. We scored every batch however long it took, but a real camera does not wait,
#   and a slow method would have to skip frames [6].
#
# ## Exercises
#
# 1. Make `EpisodicTent` predict *after* its last step. What does one step give now?
# 2. Set `alpha` to $n / (n + 16)$ for a batch of $n$, in the manner of Schneider et al. [271]. Does
#    one rule now serve every batch size?
# 3. Find a sign of collapse that needs no labels, and call `tta.reset()` when you see it. Can you
#    make a learning rate of 1 safe? Compare your rule with that of `sar`.
#
# Next: [Evaluation](04_evaluation.ipynb).
