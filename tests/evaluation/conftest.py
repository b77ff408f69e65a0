import pytest

from tta_core import load_model


@pytest.fixture(scope="session")
def digits_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(autouse=True)
def own_data(digits_folder, monkeypatch):
    monkeypatch.setenv("TTA_DATA", str(digits_folder))


@pytest.fixture
def model(own_data):
    return load_model("digits-cnn")


@pytest.fixture
def runs(monkeypatch):
    """The (label, seed) of each run that is computed from here on."""
    from tta_core.evaluation.runner import Runner

    made, run = [], Runner.run

    def listed(self, entry, seed, *args):
        made.append((entry.label, seed))
        return run(self, entry, seed, *args)

    monkeypatch.setattr(Runner, "run", listed)
    return made
