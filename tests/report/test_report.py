import itertools

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from markdown_it import MarkdownIt

from tta_core import report, survey

FAMILIES = {"batch_norm": "normalization", "tent": "model", "eta": "model"}
SUMMARY = pd.DataFrame(
    [
        ("source", 0.5, 0.48, 0.52),
        ("tent", 0.25, 0.2, 0.3),
        ("batch_norm", 0.3, np.nan, np.nan),
    ],
    columns=["method", "error", "low", "high"],
)
TWO_ORDERS = pd.concat([SUMMARY.assign(order="reset"), SUMMARY.assign(order="mixed", error=0.9)])
QUOTED = pd.DataFrame({"method": ["source", "tent", "sar"], "error": [0.8, 0.6, 0.7]})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TTA_FIGURES", str(tmp_path))
    mpl.use("agg")
    with mpl.rc_context():
        report.use_theme()
        yield tmp_path


def test_error_table_keeps_the_order_and_shows_intervals():
    assert report.error_table(SUMMARY)["error %"].to_dict() == {
        "source": "50.0 [48.0, 52.0]",
        "tent": "25.0 [20.0, 30.0]",
        "batch_norm": "30.0",
    }
    wide = report.error_table(TWO_ORDERS, by="order")
    assert (list(wide.index), list(wide)) == (list(SUMMARY["method"]), ["reset", "mixed"])
    assert wide.loc["batch_norm", "mixed"] == "90.0"


def test_published_figures_appear_only_beside_ours():
    table = report.beside_published(SUMMARY, QUOTED)
    assert list(table.index) == list(SUMMARY["method"])
    assert list(table.loc["tent"]) == ["25.0 [20.0, 30.0]", "-25.0", "60.0", "-20.0"]
    assert [name for name in table if "quoted" in name] == list(table.columns[2:])
    hollow = report.plot_errors(SUMMARY, FAMILIES, quoted=QUOTED).axes[0].lines[-1]
    assert list(hollow.get_xdata()) == [0.8, 0.6]


@pytest.mark.parametrize(
    ("summary", "message"),
    [(SUMMARY[["method", "error"]], "lacks"), (SUMMARY[:0], "no rows"), (TWO_ORDERS, "several")],
)
def test_what_is_not_a_summary_is_refused(summary, message):
    with pytest.raises(ValueError, match=message):
        report.error_table(summary)
    with pytest.raises(ValueError, match=message):
        report.plot_errors(summary, FAMILIES)


def test_a_family_has_one_colour_and_its_methods_differ():
    assert tuple(report.FAMILY_COLOURS) == survey.FAMILIES
    blue = report.FAMILY_COLOURS["model"]
    styles = report.method_styles({f"method{n}": "model" for n in range(20)}).values()
    assert {style["color"] for style in styles} == {blue}
    assert all(a != b for a, b in itertools.combinations(styles, 2))
    tent = report.plot_curves(TWO_ORDERS, "order", FAMILIES).axes[0].lines[1]
    assert (tent.get_color(), list(tent.get_ydata())) == (blue, [0.25, 0.9])
    bar = report.plot_counts(survey.per_year()).axes[0].patches[0]
    assert mpl.colors.same_color(bar.get_facecolor(), blue)


def test_figures_are_repeatable_light_and_stamped(folder):
    for name, kind in [("a", "live"), ("b", "live"), ("c", "recorded")]:
        report.show(report.plot_errors(SUMMARY, FAMILIES), name, kind, r"Costs $\5 or $6")
    a, b, c = ((folder / f"{name}.png").read_bytes() for name in "abc")
    assert a == b != c
    assert len(a) < 30_000


def test_text_in_a_table_stays_text(folder):
    texts = ["a|b", "<b>x</b>", "*x* _y_ `z`", "[1](http://x)", "&amp;", "a\\", "batch_norm [1]?"]
    report.show(pd.DataFrame({"text": texts}), "table", "literature", "Caption")
    saved = (folder / "table.md").read_text()
    tokens = MarkdownIt().enable("table").parse(saved)
    cells = [
        inner.children for opening, inner in itertools.pairwise(tokens) if opening.type == "td_open"
    ]
    assert [[(part.type, part.content) for part in cell] for cell in cells] == [
        [("text", text)] for text in texts
    ]
    assert "compiled by a model" in saved


def test_nothing_is_saved_unless_the_runner_asks(folder, monkeypatch):
    monkeypatch.delenv("TTA_FIGURES")
    monkeypatch.chdir(folder)
    report.show(SUMMARY, "table", "live", "Caption")
    assert not list(folder.iterdir())


def test_show_refuses_bad_names_and_kinds():
    with pytest.raises(ValueError, match="unknown kind"):
        report.show(SUMMARY, "table", "published", "Caption")
    with pytest.raises(ValueError, match="hyphens"):
        report.show(SUMMARY, "../table", "live", "Caption")
    report.show(SUMMARY, "table", "live", "Caption")
    with pytest.raises(FileExistsError):
        report.show(SUMMARY, "table", "live", "Caption")


def test_size_follows_the_environment(monkeypatch):
    monkeypatch.delenv("TTA_SIZE", raising=False)
    assert report.sized(3, small=1) == 3
    monkeypatch.setenv("TTA_SIZE", "small")
    assert report.sized(3, small=1) == 1
    monkeypatch.setenv("TTA_SIZE", "tiny")
    with pytest.raises(ValueError, match="TTA_SIZE"):
        report.full_size()


def test_rank_correlation_uses_the_methods_on_both_sides():
    ours = pd.DataFrame({"method": list("abcde"), "error": [0.1, 0.2, 0.3, 0.9, 0.0]})
    theirs = pd.DataFrame({"method": list("dcbaz"), "error": [0.4, 0.2, 0.3, 0.1, 0.5]})
    assert report.rank_correlation(ours, theirs) == pytest.approx(1 - 6 * 2 / (4 * 15))
    with pytest.raises(ValueError, match="three methods"):
        report.rank_correlation(ours[:2], theirs)
