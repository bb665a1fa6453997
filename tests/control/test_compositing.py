"""The composite video that drag starts from."""

import numpy as np
import pytest
import torch
from skimage import data

from boxrt.control.compositing import composite_frames
from boxrt.control.cut_outs import SourceImage
from boxrt.data.shapes import COLORS
from boxrt.perception.boxes import compute_iou
from boxrt.perception.color_detector import find_color_box
from shape_scenes import ShapeObject, ShapeScene


def composite(image, boxes):
    boxes = torch.tensor(np.array(boxes), dtype=torch.float32)
    source = SourceImage(torch.tensor(np.asarray(image)), range(boxes.shape[1]), boxes[0])
    return [frame.numpy() for frame in composite_frames([source], boxes)]


def test_object_is_moved_and_scaled_and_its_source_is_inpainted():
    scene = ShapeObject("block", "red", "grey", np.array([0.1, 0.1, 0.35, 0.35]), None)
    missing, leaving = [np.nan] * 4, (0.75, 0.5, 1.25, 1.0)
    boxes = np.array([scene.start, (0.5, 0.4, 0.9, 0.9), missing, leaving, [0.5] * 4])
    frames = composite(scene.render_first_frame(), boxes[:, None])
    assert np.array_equal(frames[0], scene.render_first_frame())
    assert compute_iou(find_color_box("red", frames[1]), boxes[1]) > 0.85
    assert np.array_equal(frames[2], frames[1])
    assert compute_iou(find_color_box("red", frames[3]), np.array([0.75, 0.5, 1, 1])) > 0.85
    assert np.abs(frames[4].astype(int) - 128).max() <= 1


@pytest.mark.parametrize("order", [1, -1])
def test_overlapping_objects_are_separated(order):
    large = ShapeObject("block", "blue", "grey", np.array([0.05, 0.05, 0.55, 0.95]), None)
    small = ShapeObject("ball", "red", "grey", np.array([0.2, 0.4, 0.4, 0.6]), None)
    destination = np.array([0.7, 0.4, 0.9, 0.6])
    boxes = np.array([[small.start, large.start], [destination, large.start]])[:, ::order]
    _, last = composite(ShapeScene((large, small)).render_first_frame(), boxes)
    assert compute_iou(find_color_box("red", last), destination) > 0.8
    assert compute_iou(find_color_box("blue", last), large.start) > 0.9
    assert np.abs(last[32, 19].astype(int) - COLORS["blue"]).max() < 20


def test_corner_of_a_box_does_not_hide_the_object_behind_it():
    block = ShapeObject("block", "blue", "grey", np.array([0, 0, 0.5, 1]), None)
    diamond = ShapeObject("diamond", "red", "grey", np.array([0.6, 0.3, 1, 0.7]), None)
    boxes = [[block.start, diamond.start], [block.start, (0.05, 0.3, 0.45, 0.7)]]
    _, last = composite(ShapeScene((block, diamond)).render_first_frame(), boxes)
    assert [tuple(last[32, 16]), tuple(last[21, 5])] == [COLORS["red"], COLORS["blue"]]


def test_whole_box_of_a_photo_moves_regardless_of_the_segmentation():
    image = data.chelsea()[:256:2, 100:356:2].copy()
    _, last = composite(image, [[(0.125, 0.25, 0.5, 0.75)], [(0.5, 0.25, 0.875, 0.75)]])
    assert np.array_equal(last[32:96, 64:112], image[32:96, 16:64])


def test_full_frame_box_is_accepted():
    image = np.full((8, 24, 3), 200, np.uint8)
    frames = composite(image, [[[0, 0, 1, 1]], [[0.5, 0, 1.5, 1]]])
    assert all(np.array_equal(frame, image) for frame in frames)
