import copy
import os
import subprocess
import sys

import pandas as pd
import pytest
from torch import nn

from tta_core import evaluate, stream
from tta_core.evaluation import records
from tta_core.evaluation.fingerprint import fingerprint
from tta_core.method import get_method
from tta_core.streams import corruptions

SMALL = stream("digits-c", images=40, corruptions="contrast", batch_size=20)
CELL = """
import torch
from tta_core.method import get_method

SCALE = 1.0

def sharpen(logits):
    return torch.mul(logits, SCALE) + 0

class Mine(get_method("source")):
    power: int = 1

    def step(self, x):
        return sharpen(super().step(x)) ** self.power
"""


def run_cell(text):
    namespace = {"__name__": "__main__"}
    exec(text, namespace)
    return namespace["Mine"]


def test_an_interrupted_sweep_resumes(model, tmp_path, runs, monkeypatch):
    write = records.write

    def interrupted(path, record):
        if len(runs) == 3:
            raise KeyboardInterrupt
        write(path, record)

    monkeypatch.setattr(records, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate(model, "tent", SMALL, 2, tmp_path)
    resumed = evaluate(model, "tent", SMALL, 2, tmp_path)
    pd.testing.assert_frame_equal(evaluate(model, "tent", SMALL, 2, tmp_path), resumed)
    assert runs[3:] == [("tent", 0), ("tent", 1)]
    assert evaluate(model, "tent", SMALL, 2).nll.tolist() == resumed.nll.tolist()


def test_no_change_reuses_a_record(model, tmp_path, runs, monkeypatch):
    def reused(model=model, method="tent", stream=SMALL, precision="fp32"):
        runs.clear()
        evaluate(model, {"it": method}, stream, 1, tmp_path, precision)
        return ("it", 0) not in runs

    def edited(edit):
        other = copy.deepcopy(model)
        edit(other)
        return other

    assert not reused()
    assert reused(copy.deepcopy(model))
    assert not reused(method=("tent", {"lr": 0.5}))
    assert not reused(precision="bf16")
    assert not reused(stream=stream("digits-c", images=40, corruptions="contrast"))
    assert not reused(edited(lambda m: m.network[-1].bias.data.add_(1e-3)))
    assert not reused(edited(lambda m: m.std.mul_(2)))
    assert not reused(edited(lambda m: setattr(m.network[0][1], "eps", 0.1)))
    assert not reused(edited(lambda m: setattr(m.network[0], "2", nn.GELU())))
    assert not reused(edited(lambda m: m.register_forward_pre_hook(lambda _, x: 1 - x[0])))
    assert not reused(edited(lambda m: m.register_forward_pre_hook(lambda _, x: 2 - x[0])))
    assert not reused(method=run_cell(CELL))
    assert reused(method=run_cell(CELL))
    assert not reused(method=run_cell(CELL.replace("+ 0", "+ 1")))
    monkeypatch.setattr(corruptions, "REVISION", corruptions.REVISION + 1)
    assert not reused()


@pytest.mark.parametrize(
    "edit", [("1.0", "2.0"), ("mul", "div"), ("int = 1", "int = 3"), ("** self", "* self")]
)
def test_an_edited_cell_has_another_fingerprint(edit):
    original = fingerprint(run_cell(CELL))
    assert fingerprint(run_cell("\n# moved down\n" + CELL)) == original
    assert fingerprint(run_cell(CELL.replace(*edit))) != original


def test_another_process_finds_the_same_records(tmp_path):
    script = CELL + (
        "from tta_core import evaluate, load_model, stream\n"
        "model = load_model('digits-cnn', pretrained=False)\n"
        "model.tags = {'a', 'b', 'c'}\n"
        f"evaluate(model, Mine, stream('digits', images=20), 1, {str(tmp_path)!r})"
    )
    for seed in "12":
        env = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", script], env=env, check=True)
    assert len(list(tmp_path.iterdir())) == 2


def test_using_a_method_leaves_its_fingerprint(model):
    class Slower(get_method("tent")):
        def step(self, x):
            return super().step(x)

    before = fingerprint(Slower), fingerprint(model)
    evaluate(model, Slower, SMALL, 1)
    assert (fingerprint(Slower), fingerprint(model)) == before


@pytest.mark.parametrize("text", ["", '{"format": 1, "key"', "[]", '{"format": 2}'])
def test_an_unreadable_record_is_named_kept_and_made_again(model, tmp_path, text):
    first = evaluate(model, [], SMALL, 1, tmp_path)
    [path] = tmp_path.iterdir()
    path.write_text(text)
    with pytest.warns(UserWarning, match=path.name):
        again = evaluate(model, [], SMALL, 1, tmp_path)
    assert again.error.tolist() == first.error.tolist()
    assert path.with_suffix(".unreadable").read_text() == text
    assert records.read(path)["format"] == 1
