import gc
import weakref

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tta_core import adapt
from tta_core.conformance.models import batches, classifier
from tta_core.engine import arena


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(1, 20_000)), max_size=40))
def test_live_blocks_never_overlap(requests):
    pool, live = arena.Arena(), {}
    pool.regions.append(arena._Region(30_000))  # so that some spill into a second region
    for slot, size in requests:
        live[slot] = pool.take(size)
        live[slot][:] = slot
        assert all((block == slot).all() for slot, block in live.items())


def test_a_view_keeps_its_block_and_a_freed_one_is_reused(fuse_everything):
    held, shape = arena.Arena.shared(), (2, 3, 4, 5)
    view = arena.empty_channels_last(shape, torch.float32)[:1].detach()
    address = view.data_ptr()
    assert arena.empty_channels_last(shape, torch.float32).data_ptr() != address
    del view
    assert arena.empty_channels_last(shape, torch.float32).data_ptr() == address
    assert held.regions


def test_memory_goes_back_with_the_last_adapter(fuse_everything, monkeypatch):
    monkeypatch.setattr(arena.Arena, "_shared", None)
    tta = adapt(classifier(), "tent")
    logits = tta(batches(1)[0])
    memory = weakref.ref(arena.Arena.shared().regions[0].memory)
    del tta
    gc.collect()
    assert memory() is None and logits.isfinite().all()
