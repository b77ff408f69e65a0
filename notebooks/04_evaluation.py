# %% [markdown]
# # Evaluation
#
# An ordinary classifier scores the same however you shuffle the test set. An adapting one does
# not: each answer depends on the rest of the batch and on all that came before. The order of the
# test data has become part of the test. **So what does it take to believe that a method works?**
#
# We look at the shifts that the field tests on (the survey's section 6), score a method by hand,
# and then change nothing but the order.

# %%
import matplotlib.pyplot as plt
import pandas as pd
import skimage.data
import torch
import torch.nn.functional as F
from torchvision.transforms.v2.functional import center_crop, resize

from tta_core import adapt, corrupt, evaluate, load_model, report, stream, survey
from tta_core.evaluation import recorded, summarize
from tta_core.methods import cards
from tta_core.streams import CORRUPTIONS, ORDERS

report.use_theme()
FAMILY = cards().set_index("name")["family"].to_dict()
SEEDS = report.sized(3, small=1)
IMAGES = report.sized(500, small=20)  # of each corruption

# %% [markdown]
# ## Which shift?
#
# Data is a joint distribution of inputs and labels, and it can move in more than one way. Under
# **covariate shift** the inputs change and their meaning does not: the same cat, in fog. Under
# **label shift** the classes come in new proportions: mostly cats today. Under **conditional
# shift** a class takes a new form: the cats are now lynxes. A **joint shift** combines them.

# %%
report.show(
    survey.table(4),
    "survey-table-4",
    "literature",
    "Survey Table 4, from the papers that its section 6 names: shifts by family",
)

# %% [markdown]
# These are the survey's examples, not a census, but the gap is one that it points out itself:
# beyond covariate shift, it is mostly model and prompt methods that have been tried.
#
# ## The standard test: 15 corruptions
#
# Hendrycks and Dietterich [110] defined 15 ways to spoil a picture, each at five severities. They
# are popular because they are cheap and leave the label alone. Most are a line or two. Contrast,
# for one, pulls each colour channel towards its mean.

# %%
photo = torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)  # by Stefan van der Walt, CC0
photo = center_crop(resize(photo, [256]), [224])[None]


def low_contrast(images, kept):
    x = images / 255
    mean = x.mean((2, 3), keepdim=True)
    return (255 * (mean + kept * (x - mean))).byte()


library = corrupt(photo, "contrast", severity=5)
torch.testing.assert_close(library, low_contrast(photo, kept=0.05), atol=1, rtol=0)

gallery = {"clean": photo[0]} | {name: corrupt(photo, name, severity=5)[0] for name in CORRUPTIONS}
report.show(
    report.plot_images(gallery, columns=6), "corruptions", "live", "The corruptions at severity 5"
)

# %% [markdown]
# ## Scoring by hand
#
# The protocol is *online*: the method sees each batch once, without labels, and its first answer
# is the one that counts. The labels go only to the scorer. `evaluate` is this loop, repeated over
# methods and seeds, and it always adds the unadapted model.

# %%
model = load_model("digits-cnn")


def digits(order, images=IMAGES):
    corruptions = ["impulse_noise", "glass_blur", "fog", "contrast"]
    return stream("digits-c", order, images=images, corruptions=corruptions, batch_size=50)


tta = adapt(model, "tent")
wrong = torch.cat([tta(x).argmax(1) != y for x, y, _ in digits("continual")])

results = evaluate(model, "tent", digits("continual"), seeds=1, precision="fp32", device="cpu")
library = summarize(results).set_index("method").loc["tent", "error"]
assert abs(library - wrong.double().mean()) < 1e-9

# %% [markdown]
# ## Five orders
#
# | Order | What arrives | Think of |
# | --- | --- | --- |
# | `reset` | One corruption at a time, with a fresh start on each | A lab that announces changes |
# | `continual` | The same, unannounced and with no fresh start | A drive through changing weather |
# | `gradual` | Each corruption swells from severity 1 to 5 and fades | Fog rolling in and out |
# | `mixed` | All corruptions shuffled together | A server with many users |
# | `correlated` | As continual, but each class comes in runs | A video that lingers on one object |
#
# Below are three neighbours from each of eight moments of every stream. The first two rows are the
# same images, since those orders differ only in what the method is told.

# %%
figure, rows = plt.subplots(len(ORDERS), figsize=(8, 2.7))
for axes, order in zip(rows, ORDERS, strict=True):
    images = torch.cat([x for x, _, _ in digits(order, images=100)])
    moments = torch.linspace(0.02, 0.96, 8).mul(len(images)).long()
    triples = [F.pad(torch.cat(list(images[t : t + 3, 0]), 1), (0, 12), value=1) for t in moments]
    axes.imshow(torch.cat(triples, 1), cmap="gray", vmin=0, vmax=1)
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.set_ylabel(order, rotation=0, ha="right", va="center")
report.show(figure, "orders", "live", "Five orders of the same digits; time runs to the right")

# %% [markdown]
# The gradual stream visits nine severities of each corruption, so we give it fewer images at each.
# It is easier by construction; compare methods within its panel, not with the other panels.

# %%
orders = pd.concat(
    summarize(
        evaluate(
            model,
            ["batch_norm", "tent", "t3a", "lame"],
            digits(order, IMAGES // 5 if order == "gradual" else IMAGES),
            seeds=SEEDS,
            precision="fp32",
        )
    )
    for order in ORDERS
)
report.show(
    report.plot_errors(orders, FAMILY, by="order"),
    "errors-by-order",
    "live",
    "The same methods under five orders (95 % intervals over seeds)",
)
report.show(
    report.error_table(orders, by="order"),
    "errors-by-order",
    "live",
    "Error in % on corrupted digits, with 95 % intervals over seeds",
)

if report.full_size():
    table = orders.pivot(index="order", columns="method", values="error")
    gain = table.rsub(table["source"], axis=0)
    assert table["source"].drop("gradual").std() < 1e-3
    assert gain.loc[["reset", "continual", "gradual"], ["batch_norm", "tent"]].min(axis=None) > 0.2
    for name in ("batch_norm", "tent"):
        assert gain.loc[["mixed", "correlated"], name].max() < gain.loc["continual", name] / 2
    assert gain["lame"].idxmax() == "correlated" and gain.loc["continual", "lame"] < 0

# %% [markdown]
# Outside the gradual panel, the dotted line of the unadapted model does not move: the images are
# the same. Everything else does. `batch_norm` and `tent` shine while each batch holds one
# corruption and all the classes. In a mixed batch no single mean and variance fit every image. In
# a correlated batch the statistics describe the class as much as the corruption, and normalising
# erases the very thing that we want to predict. Either way most of the gain is lost.
#
# `lame` leans the other way. It assumes that similar images in a batch share a label, which does
# harm on shuffled streams. It does best on the correlated one, though it cannot mend features that
# a corruption has ruined. A result on one order says little about the next.
#
# Notice too that the unadapted model's intervals have no width. A seed reshuffles the same images,
# so these intervals measure the luck of the order, and not the luck of the test set.
#
# ## At full size: ImageNet-C
#
# Here is the continual order with a ResNet-50, read from our records, beside the figures that
# Marsden and Döbler's benchmark published for the same weights.
#
# **The quoted figures are not targets.** Our images are a smaller sample, and about 6 points easier
# than the full validation set before any corruption. We regenerate the corruptions instead of
# using the released files. A shorter stream also gives `tent` and `eata` fewer steps to learn in.
# Compare the order of the methods and the gaps between them, not the levels.

# %%
imagenet = recorded("imagenet-continual")
overall, quoted = summarize(imagenet), survey.published("imagenet-continual")
setting = f"ResNet-50, {imagenet['images'].max():,} images a corruption"
report.show(
    report.beside_published(overall, quoted),
    "imagenet",
    "recorded",
    f"Continual ImageNet-C. Ours: {setting}, 95 % intervals ({overall['interval'][0]}), in "
    + ", ".join(f"{row.precision} for {row.method}" for row in overall.itertuples())
    + f". The rank correlation is {report.rank_correlation(overall, quoted):.2f}. "
    f"Quoted: {quoted['images'][0]:,} images of the released archive ({quoted['origin'][0]})",
)
report.show(
    report.plot_errors(overall, FAMILY, quoted=quoted),
    "imagenet",
    "recorded",
    f"Continual ImageNet-C: {setting}. The quoted figures use a larger, harder sample",
)
report.show(
    report.plot_curves(summarize(imagenet, by="domain"), "domain", FAMILY),
    "imagenet-by-corruption",
    "recorded",
    f"Continual ImageNet-C in the order of the stream: {setting}",
)
for whose, rows in {"Ours": overall, "Quoted": quoted}.items():
    print(f"{whose}, from worst to best:", *rows.sort_values("error", ascending=False)["method"])

# %% [markdown]
# With one seed there is no spread over seeds, so these intervals resample the images. All methods
# saw the same images and share their luck, so two intervals can overlap although one method is
# reliably ahead.
#
# A vision transformer has LayerNorm, and no batch statistics to correct. So whatever it gains is
# the method's own work. It costs four times as much an image, and our run is far shorter.

# %%
vit = recorded("imagenet-vit")
overall, quoted = summarize(vit), survey.published("imagenet-vit")
report.show(
    report.beside_published(overall, quoted),
    "imagenet-vit",
    "recorded",
    f"Continual ImageNet-C. Ours: timm's ViT-B/16, {vit['domain'].nunique()} corruptions of "
    f"{vit['images'].max()} images, 95 % intervals ({overall['interval'][0]}). The rank "
    f"correlation is {report.rank_correlation(overall, quoted):.2f}. Quoted: other weights, 15 "
    f"corruptions of {quoted['images'][0]:,} images ({quoted['origin'][0]})",
)

each = overall.set_index("method")
assert (each.loc[["tent", "eata"], "error"] - each.loc["source", "error"]).abs().max() < 0.01
assert each.loc[["tent", "eata"], "nll"].max() < each.loc["source", "nll"]

# %% [markdown]
# Our stream gives `tent` and `eata` 32 small steps, where the quoted one gives over a thousand.
# Their log-likelihood has begun to improve and their error has not yet moved, so this run neither
# confirms nor contradicts the quoted gains.
#
# ## What this does not show
#
# - Robustness in the wild. Synthetic fog is not fog, and the field has been developing methods on
#   these same 15 corruptions for years.
# - Label, conditional or joint shift, except that a correlated stream is a label shift from one
#   batch to the next.
# - Whether the confidences can be trusted. Minimising entropy makes a model surer whether or not it
#   makes it right; the results have an `ece` column for that.
#
# ## Exercises
#
# 1. Compare `ece`, the calibration error, of `batch_norm` and `tent` in `orders`. Where does Tent
#    gain confidence without gaining accuracy?
# 2. Raise the `concentration` of the correlated stream from 0.1 towards 100. Where does
#    `batch_norm` overtake `lame`?
# 3. Play the corruptions in reverse. Which methods can tell the difference, and why only those?
#
# Next: [Applications](05_applications.ipynb).
