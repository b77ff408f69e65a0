# %% [markdown]
# # Applications
#
# So far we have spoiled the pictures ourselves, and then repaired the damage. Real shifts are not
# so obliging, and most data is not a picture. **Do the same methods work away from their
# benchmark?**
#
# After a look at the survey's section 7 we try two cases: digits that other people wrote and
# another machine scanned, and a table of medical measurements from a drifting instrument.

# %%
import copy

import pandas as pd
import sklearn.datasets
import torch
import torch.nn.functional as F
from torch import nn

from tta_core import adapt, evaluate, load_model, report, stream, survey
from tta_core.digits import load_digits
from tta_core.evaluation import summarize
from tta_core.evaluation.intervals import t_interval
from tta_core.methods import cards
from tta_core.streams import image_set

report.use_theme()
FAMILY = cards().set_index("name")["family"].to_dict()
SEEDS = report.sized(5, small=2)

# %% [markdown]
# ## Where it has been tried
#
# Wherever a sensor ages or a user changes, someone has tried adapting at test time: in hospitals,
# on video, on point clouds, in speech and in control.

# %%
report.show(
    report.plot_counts(survey.counts("application").T),
    "applications",
    "literature",
    "Papers by application (image classification is a selection, not a count)",
)
report.show(survey.table(5), "survey-table-5", "literature", "Survey Table 5: applications")

# %% [markdown]
# Many application papers are "unplaced": the survey lists them without saying what each adapts.
# A question mark flags a placement read from a damaged copy of its table. Among the rest, model
# adaptation reaches the most fields, since any task can be given some loss without labels. Prompt
# adaptation gathers where there is a language model to prompt.
#
# ## Other hands, another scanner
#
# scikit-learn ships the UCI digits (Alpaydin and Kaynak, 1998): other writers, reduced to 8 × 8
# pixels. We enlarge them to the 20-pixel box that an MNIST digit fills and change nothing else.
# Nobody designed this shift. `image_set` makes a data set of any labelled images.

# %%
uci = sklearn.datasets.load_digits()
small = torch.tensor(uci.images, dtype=torch.float32)[:, None] / 16
enlarged = F.pad(F.interpolate(small, size=20, mode="bilinear"), [6] * 4)
pixels = (255 * enlarged).round().byte().expand(-1, 3, -1, -1)

mnist, _ = load_digits("test")
gallery = {
    f"{name} {digit}": images[digit]
    for name, images in {"MNIST": mnist, "UCI": pixels}.items()
    for digit in range(10)
}
report.show(report.plot_images(gallery, columns=10), "two-domains", "live", "Two kinds of digit")

# %%
scanned = stream(
    image_set("uci-digits", pixels, uci.target), images=report.sized(None, small=100), batch_size=50
)
entrants = {
    "digits-cnn": ["batch_norm", "alpha_bn", "tent", "eta", "t3a", "lame"],
    "digits-cnn-gn": ["tent", "eta", "t3a", "lame"],  # it has no batch statistics to replace
}
transfer = pd.concat(
    summarize(evaluate(load_model(name), methods, scanned, seeds=SEEDS, precision="fp32"))
    for name, methods in entrants.items()
)
report.show(
    report.plot_errors(transfer, FAMILY, by="model"),
    "mnist-to-uci",
    "live",
    "From MNIST to UCI digits, with BatchNorm (left) and GroupNorm (right)",
)

if report.full_size():
    gain = transfer.pivot(index="method", columns="model", values="error")
    gain = gain.loc["source"] - gain
    assert gain.loc["batch_norm", "digits-cnn"] > 0.05
    assert (gain.loc["t3a"] > 0).all() and (gain.loc["lame"] < 0).all()
    assert gain.loc["t3a", "digits-cnn-gn"] > gain.loc["tent", "digits-cnn-gn"]
    assert transfer["error"].min() > 0.1

# %% [markdown]
# New statistics help again, but this time much of the error stays. These digits differ in shape,
# and no mean or variance can redraw a stroke. The ranking has changed too. `t3a`, which did little
# against corruptions, helps both networks and beats `tent` on the GroupNorm one. That suggests
# that the features still tell the classes apart, and it is the templates that are out of date.
#
# ## A table, and an instrument that drifts
#
# Nothing in these methods is about pixels. The Wisconsin breast cancer table (Wolberg, Street and
# Mangasarian, 1995) has 30 measurements of cell nuclei for each biopsy, labelled malignant or
# benign. We train a small network on half of the rows. Its first layer is a BatchNorm, which does
# the usual job of standardising the columns.

# %%
cancer = sklearn.datasets.load_breast_cancer()
rows, labels = torch.tensor(cancer.data, dtype=torch.float32), torch.tensor(cancer.target)
train, test = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0)).chunk(2)

with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    mlp = nn.Sequential(nn.BatchNorm1d(30), nn.Linear(30, 16), nn.ReLU(), nn.Linear(16, 2))
optimizer = torch.optim.AdamW(mlp.parameters(), lr=1e-2)
for _ in range(100):
    optimizer.zero_grad()
    F.cross_entropy(mlp(rows[train]), labels[train]).backward()
    optimizer.step()
mlp = mlp.eval()

# %% [markdown]
# We simulate an instrument that slips out of calibration: each column gets a gain and an offset of
# its own, which grow with the drift. By hand, the cure is to standardise each batch by its own mean
# and deviation. That is exactly what `batch_norm` does to this network, and for this kind of drift
# the cure is complete: the predictions are those of an instrument that never drifted.


# %%
def drifted(x, drift, seed):
    gain, offset = torch.randn(2, 30, generator=torch.Generator().manual_seed(seed))
    return x * (0.2 * drift * gain).exp() + drift * offset * rows[train].std(0)


def restandardised(mlp, x):
    norm, rest = mlp[0], mlp[1:]
    z = (x - x.mean(0)) / (x.var(0, correction=0) + norm.eps).sqrt()
    return rest(z * norm.weight + norm.bias)


x = drifted(rows[test], drift=2, seed=0)
library = adapt(mlp, "batch_norm")(x)
torch.testing.assert_close(library, restandardised(mlp, x), atol=1e-3, rtol=0)

# BatchNorm's small constant ε is not rescaled with the columns, so we compare without it.
exact = copy.deepcopy(mlp)
exact[0].eps = 1e-12
tta = adapt(exact, "batch_norm")
torch.testing.assert_close(tta(x), tta(rows[test]), atol=1e-2, rtol=0)

# %% [markdown]
# That looks like a free lunch, so let us also try the opposite case. The instrument is perfect,
# but the clinic changes: from a screening centre, where few biopsies are malignant, to a referral
# hospital, where most are. Each batch of 32 is drawn from the held-out rows.

# %%
malignant = labels[test] == list(cancer.target_names).index("malignant")
usual = malignant.float().mean().item()


def errors(drift, share, seed):
    """Each method's error on 8 batches, of which about `share` is malignant."""
    odds = torch.where(malignant, share / usual, (1 - share) / (1 - usual))
    generator = torch.Generator().manual_seed(seed)
    drawn = test[torch.multinomial(odds, 8 * 32, replacement=True, generator=generator)]
    inputs = drifted(rows[drawn], drift, seed).split(32)
    for method in ("source", "batch_norm", "tent", "t3a"):
        tta = adapt(mlp, method)
        guesses = torch.cat([tta(x).argmax(1) for x in inputs])
        yield method, (guesses != labels[drawn]).float().mean().item()


DRIFT, CLINIC = "drift of the instrument", "share of malignant cases"
cases = {(DRIFT, f"{drift}"): (drift, usual) for drift in (0, 1, 2, 3, 4)}
cases |= {(CLINIC, f"{share:.0%}"): (0, share) for share in (0.02, 0.2, 0.4, 0.7, 0.98)}
runs = [
    (*case, *result)
    for case, settings in cases.items()
    for seed in range(3 * SEEDS)
    for result in errors(*settings, seed)
]
shifts = (
    pd.DataFrame(runs, columns=["shift", "level", "method", "error"])
    .groupby(["shift", "level", "method"], sort=False, as_index=False)["error"]
    .agg(error="mean", low=lambda e: t_interval(e)[0], high=lambda e: t_interval(e)[1])
)
report.show(
    report.plot_curves(shifts, "level", FAMILY, by="shift"),
    "drift-and-prevalence",
    "live",
    "The cure for one shift is poison under another (95 % intervals over seeds)",
)

if report.full_size():
    table = shifts.pivot(index=["shift", "level"], columns="method", values="error")
    drift, clinic = table.loc[DRIFT], table.loc[CLINIC].loc[["2%", "98%"]]
    for name in ("batch_norm", "tent"):
        assert drift[name].max() < 0.1 < drift.loc["4", "source"]
        assert (clinic[name] > clinic["source"] + 0.1).all()

# %% [markdown]
# On the left, the unadapted network decays while `batch_norm` and `tent` do not notice the drift.
# On the right they create the problem. Centring a batch declares its average member to be an
# average patient. In a ward where nearly everyone is ill, the milder cases are then called healthy,
# and at the screening centre healthy people are called ill. The unadapted model was fine.
#
# Both shifts move the column means, and the means alone do not say which has happened. Before you
# switch adaptation on, you have to know something about *why* your data moves.
#
# ## What this does not show
#
# - Anything about clinical use. The drift is simulated, and in just the form that BatchNorm
#   cancels. The batches reuse a few hundred rows, and the intervals cover only the draws and the
#   direction of the drift.
# - Segmentation, video, 3D or language. Their outputs have structure, and most papers in Table 5
#   design a loss for it, such as agreement between neighbouring frames.
#
# ## Exercises
#
# 1. Make the drift nonlinear, say by clipping each column at its training median. How much can
#    `batch_norm` still repair?
# 2. Apply both shifts at once and add `alpha_bn`. Is there an `alpha` that beats both `source` and
#    `batch_norm`? Could you have found it without labels?
# 3. Split the errors on the right into missed cancers and false alarms. Would the mean error alone
#    have led you to the right decision?
