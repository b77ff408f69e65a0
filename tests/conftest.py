import pytest

from tta_core.engine import arena, filters, fused
from tta_core.method import REGISTRY


@pytest.fixture
def fuse_everything(monkeypatch):
    """Send small tensors down the paths that otherwise serve only large ones."""
    monkeypatch.setattr(fused, "SMALLEST", 2)
    monkeypatch.setattr(arena, "SMALLEST", 1)
    monkeypatch.setattr(filters, "AVX512", True)


@pytest.fixture(autouse=True)
def forget_methods_defined_by_tests():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)
