"""The memories against lists, and the source sample against its promise."""

from types import SimpleNamespace

import pytest
import torch
from naive import ReservoirList, TimelyList, seeded

from tta_core.parts.memory import BalancedReservoir, Queue, TimelyMemory
from tta_core.parts.source import Sample, class_means, draw
from tta_core.state import State

SIZES = [1, 7, 30, 2, 60, 50]
each_shape = pytest.mark.parametrize(("capacity", "classes"), [(1, 2), (8, 2), (10, 4), (6, 1000)])


def empty(kind, capacity, classes):
    net = SimpleNamespace(classes=classes, input_shape=(1,), input_dtype=torch.float32)
    return kind(net, State(torch.empty(0)), capacity)


def stream(classes):
    """Batches of numbered inputs, with skewed labels and with entropies."""
    skew, entropies = torch.rand(2, sum(SIZES), generator=seeded(), dtype=torch.float64)
    columns = torch.arange(len(skew)).float()[:, None], (skew**4 * classes).long(), entropies
    return zip(*(column.split(SIZES) for column in columns), strict=True)


@each_shape
def test_the_timely_memory_holds_what_a_list_does(capacity, classes):
    ours, plain = empty(TimelyMemory, capacity, classes), TimelyList(capacity, classes)
    for x, labels, entropies in stream(classes):
        ours.offer(x, labels, entropies)
        for row in zip(x[:, 0].tolist(), labels.tolist(), entropies.tolist(), strict=True):
            plain.offer(*row)
        held = zip(ours.images[:, 0].tolist(), ours.ages.tolist(), strict=True)
        assert sorted(held) == [(item["x"], item["age"]) for item in plain.items]


@each_shape
def test_the_reservoir_holds_what_a_list_does(capacity, classes):
    ours, plain = empty(BalancedReservoir, capacity, classes), ReservoirList(capacity, seeded())
    generator = seeded()
    for x, labels, _ in stream(classes):
        ours.offer(x, labels, generator)
        for row in zip(x[:, 0].tolist(), labels.tolist(), strict=True):
            plain.offer(*row)
        assert ours.images[:, 0].tolist() == plain.xs


def test_the_reservoir_is_balanced_after_a_stream_sorted_by_class():
    memory, labels = empty(BalancedReservoir, 12, 3), torch.tensor([0] * 100 + [1] * 9 + [2] * 40)
    memory.offer(labels[:, None].float(), labels, seeded())
    assert memory.images[:, 0].long().bincount().tolist() == [4, 4, 4]


def test_a_memory_refuses_inputs_of_another_size():
    with pytest.raises(ValueError, match="Resize them"):
        empty(TimelyMemory, 4, 2).offer(torch.zeros(1, 2), torch.tensor([0]), torch.zeros(1))


def test_a_queue_holds_the_latest_rows():
    queue, pushed = Queue(State(torch.empty(0)), "queue", 5), 0
    for size in (2, 0, 2, 3, 12, 5, 1):
        queue.push(torch.arange(pushed, pushed := pushed + size).float())
        assert sorted(queue.rows.tolist()) == list(range(pushed))[-5:]


def numbered(count):
    return [(rows[:, None].float(), rows) for rows in torch.arange(count).split(4)]


def test_the_source_sample_is_uniform():
    generator, counts = seeded(), torch.zeros(10)
    for _ in range(1000):
        images, labels = Sample(numbered(10), 3, generator).tensors()
        assert images[:, 0].equal(labels.float()) and len(labels.unique()) == 3
        counts[labels] += 1
    assert (counts - 300).abs().max() < 50  # 3.5 standard deviations


@pytest.mark.parametrize("read_first", [0, 1, 3])
def test_the_source_sample_sees_each_batch_once(read_first):
    sample = Sample(numbered(10), 100, seeded())
    list(zip(range(read_first), sample, strict=False))
    assert sample.tensors()[1].tolist() == list(range(10))


def test_a_drawn_batch_keeps_its_labels_and_has_no_repeats():
    images, labels = draw(torch.arange(9.0), torch.arange(9), 20, seeded())
    assert images.equal(labels.float())
    assert labels.tolist() != sorted(labels.tolist()) == list(range(9))


def test_a_class_without_rows_has_a_zero_mean():
    means, counts = class_means(torch.tensor([[1.0], [5], [2]]), torch.tensor([0, 2, 0]), 3)
    assert (means[:, 0].tolist(), counts.tolist()) == ([1.5, 0, 5], [2, 0, 1])
