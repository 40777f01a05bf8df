"""Boxes against an oracle: a tensor whose elements are their own flat indices."""

import random
from itertools import combinations_with_replacement
from math import prod

import numpy as np
import pytest

from shardwise.layout.boxes import Box, boxes_of, tiles

SHAPES = [(), (1,), (7,), (0, 3), (3, 0), (3, 4), (1, 5), (5, 1), (3, 3, 3), (2, 1, 4), (3, 2, 2, 3), (2, 2, 2, 2, 2)]


def whole(shape):
    return Box((0,) * len(shape), shape)


def indices(shape, box):
    return np.arange(prod(shape)).reshape(shape)[box.within(whole(shape))].reshape(-1).tolist()


def random_box(shape, generator):
    offsets = tuple(generator.randrange(length) for length in shape)
    return Box(offsets, tuple(generator.randint(1, length - at) for at, length in zip(offsets, shape, strict=True)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_range_is_a_few_boxes_in_order(shape):
    for start, stop in combinations_with_replacement(range(prod(shape) + 1), 2):
        boxes = boxes_of(shape, start, stop)
        assert [index for box in boxes for index in indices(shape, box)] == list(range(start, stop))
        assert len(boxes) <= max(1, 2 * len(shape) - 1)
        assert all(box.numel and indices(shape, box) == list(range(*box.span(shape))) for box in boxes)
        assert tiles(shape, boxes_of(shape, 0, start) + boxes + boxes_of(shape, stop, prod(shape)))


@pytest.mark.parametrize(("start", "stop"), [(-1, 2), (3, 2), (0, 13)])
def test_a_range_outside_the_tensor_is_refused(start, stop):
    with pytest.raises(ValueError, match="not a range"):
        boxes_of((3, 4), start, stop)


@pytest.mark.parametrize("shape", [shape for shape in SHAPES if prod(shape)], ids=str)
def test_intersection_and_span(shape):
    generator = random.Random(0)
    for _ in range(200):
        first, second = random_box(shape, generator), random_box(shape, generator)
        elements = indices(shape, first)
        assert first.span(shape) == (elements[0], elements[-1] + 1)
        shared = sorted(set(elements) & set(indices(shape, second)))
        if (common := first.intersect(second)) is None:
            assert not shared
        else:
            assert np.reshape(np.reshape(elements, first.sizes)[common.within(first)], -1).tolist() == shared


@pytest.mark.parametrize("shape", [(), (4,), (2, 3), (2, 2, 2)], ids=str)
def test_tiles_agrees_with_counting(shape):
    generator = random.Random(0)
    outcomes = set()
    for _ in range(2000):
        boxes = [random_box(shape, generator) for _ in range(generator.randint(0, 4))]
        expected = sorted(index for box in boxes for index in indices(shape, box)) == list(range(prod(shape)))
        assert tiles(shape, boxes) == expected, boxes
        outcomes.add(expected)
    assert outcomes == {True, False}


def test_tiles_ignores_empty_boxes_and_refuses_misshapen_ones():
    assert tiles((2, 3), [whole((2, 3)), Box((2, 0), (0, 3))])
    for box in [Box((0, 0), (3, 3)), Box((-1, 0), (3, 3)), Box((0,), (6,)), Box((2, 3), (-2, -3))]:
        assert not tiles((2, 3), [box])
