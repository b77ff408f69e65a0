"""Methods on zero-shot models and prompts, against plain transcriptions of their rules."""

import math
from collections import Counter

import cmaes
import pytest
import torch
from naive import assert_follows, entropy, entropy_of_the_mean, seeded, step
from timm.models import VisionTransformer as TimmTransformer
from torch import nn
from torch.nn import functional as F
from torch.optim import AdamW
from torchvision.models import VisionTransformer as TorchvisionTransformer

from tta_core import State, adapt
from tta_core.conformance import models
from tta_core.conformance.preparing import prepared, tokenize
from tta_core.methods.prompt import zero
from tta_core.parts.augment import crop_flip
from tta_core.parts.evolution import Evolution

K, SCALE = 5, 20
X = models.batches(1, 24)[0].double().split([9, 1, 14])
FEW = X[0][:3].split(2)
SEVEN = (
    *("itap of a {}.", "a bad photo of the {}.", "a origami {}.", "a photo of the large {}."),
    *("a {} in a video game.", "art of the {}.", "a photo of the small {}."),
)


def model():
    """In float64, with the rows of its last layer computed again at that precision."""
    net = prepared("zero-shot", classes=K).double().requires_grad_(False)
    net.base.head.weight.copy_(SCALE * read(net, worded("a photo of a {}.")))
    return net


def worded(template):
    return [template.format(name) for name in range(K)]


def read(net, prompts, context=None):
    """Unit text vectors. `context` replaces the embeddings that follow the start token."""
    reader, ids = net.auxiliary.encoder, tokenize(prompts)
    tokens = reader.table.weight[ids]
    if context is not None:
        tokens[:, 1 : 1 + len(context)] = context
    last = tokens[range(len(ids)), (ids > 0).sum(1) - 1]
    return F.normalize(reader.layers(tokens.mean(1) + last))


def ensemble(net, templates=SEVEN):
    return F.normalize(sum(read(net, worded(template)) for template in templates))


def see(net, x):
    return net.base.features(x.clone())


def views_of(net, x, count, generator):
    for image in x:
        crops = crop_flip(torch.stack([image] * (count - 1)), generator) if count > 1 else x[:0]
        yield see(net, torch.cat([image[None], crops]))


def surest(z, count):
    return entropy(z).argsort(stable=True)[:count]


def assert_follows_by_image(name, episode, batches, count=64, **options):
    """`episode` takes the features of one image's `count` views."""
    net, generator = model(), seeded()
    tta = adapt(net, name, **options)
    seeded(tta)
    example = (torch.stack(list(map(episode, views_of(net, x, count, generator)))) for x in batches)
    assert_follows(tta, example, batches)


@pytest.mark.parametrize("options", [{}, {"templates": ["{} at night.", "two of {0}, {}."]}])
def test_prompt_ensemble(options):
    net, templates = model(), options.get("templates", SEVEN)
    prompts = ([t.replace("{}", str(name)) for t in templates] for name in range(K))
    text = F.normalize(torch.stack([read(net, own).mean(0) for own in prompts]))
    example = (SCALE * see(net, x) @ text.T for x in X)
    assert_follows(adapt(net, "prompt_ensemble", **options), example, X)


def test_descriptions_score_the_mean_cosine_over_their_sentences():
    joined = {
        **dict.fromkeys(["a round shape", "used in sums"], "which is"),
        **dict.fromkeys(["has a loop", "often thin", "typically black"], "which"),
        **dict.fromkeys(["may lean", "can curl"], "which"),
        **dict.fromkeys(["two strokes", "canny edges"], "which has"),
    }
    net, known = model(), {str(k): list(joined)[k : 2 * k + 1] for k in range(K)}

    def score(x, name):
        sentences = [f"{name}, {joined[feature]} {feature}" for feature in known[name]]
        return SCALE * (see(net, x) @ read(net, sentences).T).mean(1)

    example = (torch.stack([score(x, name) for name in known], 1) for x in X)
    assert_follows(adapt(net, "descriptions", descriptions=known), example, X)


@pytest.mark.parametrize("last", [{}, {"4": []}, {"4": "one string"}])
def test_descriptions_name_the_class_that_has_none(last):
    known = {name: ["a shape"] for name in "0123"} | last
    with pytest.raises(ValueError, match="no list of descriptions of '4'"):
        adapt(model(), "descriptions", descriptions=known)(X[1])


def test_vte():
    text = ensemble(model())

    def episode(f):
        return SCALE * text @ f[surest(SCALE * f @ text.T, 6)].mean(0)

    assert_follows_by_image("vte", episode, FEW)


def shares(votes, winner):
    votes = torch.tensor([votes[k] + 0.01 + 0.01 * (k == winner) for k in range(K)], dtype=float)
    return (votes / votes.sum()).log()


def test_zero():
    head, divided = model().base.head, []

    def episode(f):
        ranked = head(f)[surest(head(f), 64)].argmax(1).tolist()
        votes = Counter(ranked[:19])
        divided.append(len(votes) > 1)
        leaders = [k for k in votes if votes[k] == max(votes.values())]
        return shares(votes, next(k for k in ranked[19:] + ranked if k in leaders))

    assert_follows_by_image("zero", episode, X[:1])
    assert any(divided)


@pytest.mark.parametrize(
    ("ranked", "winner"),
    [
        ([1, 3, 1, 3, 0, 3, 1, 1], 3),  # the first rejected view that names a tied class
        ([3, 1, 1, 3, 0, 2, 1, 3], 1),
        ([3, 1, 1, 3, 0, 0, 2, 2], 3),  # none does, so the most confident kept one
        ([0, 1, 1, 3, 0, 0, 0, 0], 1),  # no tie, so the rejected views have no say
    ],
)
def test_zero_in_a_tie(ranked, winner, monkeypatch):
    logits = F.one_hot(torch.tensor(ranked), K).double() * torch.arange(8, 0, -1)[:, None]
    monkeypatch.setattr(zero, "encode_views", lambda *_: (None, logits.roll(3, 0)[None]))
    found = adapt(model(), "zero", views=8, keep=0.5)(X[1])[0]
    assert found.argmax() == winner
    torch.testing.assert_close(found, shares(Counter(ranked[:4]), winner))


@pytest.mark.parametrize(("name", "weight"), [("tpt", 0), ("c_tpt", 50)])
@pytest.mark.parametrize(("steps", "words"), [(1, "a photo of a"), (2, "a photo of a"), (3, "art")])
def test_tpt_and_c_tpt(name, weight, steps, words):
    net, prompts = model(), worded(words + " {}.")

    def episode(f):
        ids = tokenize([words])[0, 1 : 1 + len(words.split())]
        context = nn.Parameter(net.auxiliary.encoder.table.weight[ids])
        optimizer = AdamW([context], 5e-3, weight_decay=0.01)
        kept = f[surest(SCALE * f @ read(net, prompts).T, 6)]
        for _ in range(steps):
            text = read(net, prompts, context)
            dispersion = (text - text.mean(0)).norm(dim=1).mean()
            step(optimizer, entropy_of_the_mean(SCALE * kept @ text.T) - weight * dispersion)
        return SCALE * read(net, prompts, context) @ f[0]

    assert_follows_by_image(name, episode, FEW, steps=steps, context=words)


def remember(cache, label, h, item, capacity):
    cache[label] = sorted([*cache.get(label, []), (h, item)], key=lambda pair: pair[0])[:capacity]


@pytest.mark.parametrize("count", [1, 16])
def test_tda_with_views(count):
    """The entropy is that of the kept views' mean probabilities, as in the authors' code."""
    head, positive, negative = model().base.head, {}, {}

    def episode(views):
        kept = views[surest(head(views), 8)]
        f, z, p = kept.mean(0), head(kept).mean(0), head(kept).softmax(1).mean(0)
        h, label = entropy_of_the_mean(head(kept)), int(z.argmax())
        remember(positive, label, h, f, 3)
        if 0.2 < h / math.log2(K) < 0.5:
            remember(negative, label, h, (f, ((p > 0.03) & (p < 1)).double()), 2)
        for k, items in positive.items():
            z[k] += sum(2 * (-5 * (1 - f @ key)).exp() for _, key in items)
        for items in negative.values():
            z -= sum(0.117 * (f @ key - 1).exp() * mask for _, (key, mask) in items)
        return z

    assert_follows_by_image("tda", episode, X, count, views=count, keep=0.5)
    assert negative and max(map(len, positive.values())) == 3


@pytest.mark.parametrize("alignment", [0.0, 2.5])
@pytest.mark.parametrize(("views", "kept"), [(1, 1), (16, 8)])
def test_dpe(alignment, views, kept):
    cache, texts, sure = {}, [model().base.head.weight / SCALE], []

    def episode(f):
        start = F.normalize(sum(texts))
        first = SCALE * f @ start.T
        best = surest(first, kept)
        label, h = int(first[best].mean(0).argmax()), entropy_of_the_mean(first[best])
        remember(cache, label, h, F.normalize(f[best].mean(0), dim=0), 3)
        cached = sorted(cache)
        means = F.normalize(torch.stack([sum(key for _, key in cache[k]) for k in cached]))
        residuals = [nn.Parameter(torch.zeros_like(rows)) for rows in (start, means)]

        def moved():
            text, visual = F.normalize(start + residuals[0]), F.normalize(means + residuals[1])
            z = SCALE * f @ text.T
            z[:, cached] += 3 * (-8 * (1 - f @ visual.T)).exp()
            return text, visual, z

        text, visual, z = moved()
        info_nce = F.cross_entropy(visual @ text[cached].T / 0.01, torch.arange(len(cached)))
        loss = entropy_of_the_mean(z[surest(z, kept)]) + alignment * info_nce
        step(AdamW(residuals, 6e-4, eps=1e-3, weight_decay=0.1), loss)
        text, _, z = (tensor.detach() for tensor in moved())
        sure.append(entropy(z[0]) / math.log2(K) < 0.25)
        if sure[-1]:
            texts.append(text)
        return z[0]

    options = {"views": views, "keep": 0.5, "alignment": alignment, "threshold": 0.25}
    assert_follows_by_image("dpe", episode, X, views, **options)
    assert 2 < sum(sure) < len(sure) and len(cache) > 1


def test_evolution_is_an_uninterrupted_cma():
    ours = Evolution(State(torch.empty(0)), size=5, population=8)
    theirs, generator = cmaes.CMA(torch.zeros(5).double().numpy(), 1.0, population_size=8), seeded()
    for _ in range(12):
        candidates = ours.ask(generator)
        costs = (candidates.cumsum(1) - 3).square().sum(1)
        ours.tell(candidates, costs)
        theirs.tell(list(zip(candidates.numpy(), costs.tolist(), strict=True)))
        for name, value in vars(theirs).items():
            if name in ours.held:
                assert ours.held[name].numpy() == pytest.approx(value, abs=1e-10)

    ours.population = 50_000
    draws = (ours.ask(generator) - torch.tensor(theirs.mean)) / theirs._sigma
    assert draws.mean(0).abs().max() < 0.03
    assert draws.T.cov().numpy() == pytest.approx(theirs._C, abs=0.04)


def timm_transformer(**settings):
    sizes = {"num_classes": K, "embed_dim": 8, "depth": 3, "num_heads": 2}
    net = TimmTransformer(8, 4, **sizes, **settings)

    def embed(x):
        return net._pos_embed(net.patch_embed(x))

    def pool(tokens):
        return net.forward_head(net.norm(tokens), pre_logits=True)

    return net, embed, list(net.blocks), [block.norm1 for block in net.blocks], pool, net.head


def torchvision_transformer():
    net = TorchvisionTransformer(8, 4, 3, num_heads=2, hidden_dim=8, mlp_dim=16, num_classes=K)
    blocks = list(net.encoder.layers)

    def embed(x):
        first = net.class_token.expand(len(x), -1, -1)
        return torch.cat([first, net._process_input(x)], 1) + net.encoder.pos_embedding

    def pool(tokens):
        return net.encoder.ln(tokens)[:, 0]

    return net, embed, blocks, [block.ln_1 for block in blocks], pool, net.heads


@pytest.mark.parametrize(
    "make",
    [timm_transformer, lambda: timm_transformer(global_pool="avg"), torchvision_transformer],
    ids=["timm", "timm with average pooling", "torchvision"],
)
@torch.no_grad()
def test_foa(make):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        net, embed, blocks, norms, pool, head = make()
        for parameter in net.double().eval().parameters():
            parameter += 0.3 * torch.randn_like(parameter)

    def run(x, prompt):
        """The normalised class token after each block, and the features."""
        tokens, seen = embed(x), []
        tokens = torch.cat([tokens[:, :1], prompt.expand(len(x), -1, -1), tokens[:, 1:]], 1)
        for block, norm in zip(blocks, [*norms[1:], None], strict=True):
            tokens = block(tokens)
            seen += [] if norm is None else [norm(tokens[:, 0])]
        f = pool(torch.cat([tokens[:, :1], tokens[:, 1 + len(prompt) :]], 1))
        return torch.cat([*seen, f], 1), f

    source = [x.double() ** 2 for x in models.batches(2, 8, seed=2)]
    clean, clean_features = run(torch.cat(source), torch.zeros(0, 8).double())
    tta, told = adapt(net, "foa", source=source, population=5), []
    tell, best, running, winners = tta.search.tell, tta.best.clone(), None, set()
    tta.search.tell = lambda *generation: (told.append(generation), tell(*generation))
    assert best.shape == (3, 8) and 0.05 < best.abs().max() <= 0.0625

    for x in (*X, X[0]):
        logits, (proposed, told_costs) = tta(x), told.pop()
        candidates, costs, features = [*proposed.view(5, 3, 8), best], [], []
        for prompt in candidates:
            tokens, f = run(x, prompt)
            std = tokens.std(0) if len(x) > 1 else 0
            gap = (tokens.mean(0) - clean.mean(0)).square() + (std - clean.std(0)).square()
            costs.append(entropy(head(f)).sum() + 0.4 * len(x) / 64 * gap.sum())
            features.append(f)
        torch.testing.assert_close(told_costs, torch.stack(costs[:5]))
        winner = costs.index(min(costs))
        shift = 0 if running is None else clean_features.mean(0) - running
        torch.testing.assert_close(logits, head(features[winner] + shift))
        best, mean = candidates[winner], torch.cat(features).mean(0)
        running = mean if running is None else 0.9 * running + 0.1 * mean
        winners.add(winner)
    assert len(winners) > 1


def test_foa_refuses_a_model_without_tokens():
    with pytest.raises(ValueError, match="foa needs a vision transformer"):
        adapt(models.classifier(), "foa", source=models.source())


@pytest.mark.parametrize("name", ["prompt_ensemble", "descriptions", "vte", "tpt", "c_tpt"])
@pytest.mark.parametrize("recipe", ["", "dda"])
def test_a_model_without_a_text_encoder_is_refused(name, recipe):
    with pytest.raises(ValueError, match=rf"{name} needs .* load_model\(.*classes="):
        adapt(prepared(recipe), name)
