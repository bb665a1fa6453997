import copy
import pickle
import re
import subprocess
import sys
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

from boxrt.errors import InputError
from boxrt.scene import Scene, Soft, Track, as_scene

BOX = (0.25, 0.25, 0.5, 0.5)


def make_scene_with_all_fields():
    track = Track({0: (10, 10, 50, 50), -1: Soft(60, 0, 99, 70)}, [(30, 90)], "a dog", (1, 0, 0))
    return Scene([track, Track({0: (0, 0, 9, 9), 4: None})], "pixels", (100, 100), "random")


def test_scenes_have_value_semantics():
    scene = make_scene_with_all_fields()
    for duplicate in (
        make_scene_with_all_fields(),
        pickle.loads(pickle.dumps(scene)),
        copy.deepcopy(scene),
    ):
        assert duplicate == scene
        assert hash(duplicate) == hash(scene)
    assert replace(scene, margin=0) != scene
    assert replace(scene.tracks[0], phrase="a cat").keys == scene.tracks[0].keys


def test_equality_ignores_key_order_but_not_softness():
    assert len({Track({0: BOX, 3: None}), Track({3: None, 0: BOX})}) == 1
    assert Track({0: BOX}) != Track({0: Soft(*BOX)})


def test_scenes_are_immutable():
    scene = make_scene_with_all_fields()
    track = scene.tracks[0]
    for instance, field in [(scene, "margin"), (track, "keys"), (track.keys[-1], "x0")]:
        with pytest.raises(FrozenInstanceError):
            setattr(instance, field, 0)
    with pytest.raises(TypeError):
        track.keys[1] = BOX


def test_input_is_copied():
    box, point = list(BOX), [0.5, 0.5]
    keys, path = {0: box}, [point]
    tracks = [Track(keys, path)]
    scene = Scene(tracks)
    assert (keys, path) == ({0: [0.25, 0.25, 0.5, 0.5]}, [[0.5, 0.5]])
    box[0] = point[0] = 0
    keys.clear()
    tracks.clear()
    assert scene == Scene([Track({0: BOX}, [(0.5, 0.5)])])


def test_numpy_scalars_are_converted_to_python_numbers():
    keys = {np.int64(0): np.float32(BOX), np.int8(-1): Soft(*np.float16(BOX))}
    track = Track(keys, np.array([[1, 1]]), color=np.ones(3))
    assert repr(track) == repr(Track({0: BOX, -1: Soft(*BOX)}, [(1, 1)], color=(1, 1, 1)))


def test_as_scene_accepts_scenes_lists_and_files(tmp_path):
    scene = Scene([Track({0: BOX}), Track({1: BOX})])
    path = scene.save(tmp_path / "scene.json")
    assert as_scene(scene) is scene
    assert as_scene([{0: BOX}, Track({1: BOX})]) == as_scene(path) == as_scene(str(path)) == scene


def test_boxes_may_lie_outside_the_frame():
    assert Scene([{0: (-1, -0.5, 0, 2)}]).tracks[0].keys[0] == (-1, -0.5, 0, 2)
    corner = Track({0: (0, 0, 0, 0)}, path=[(1, 1), (90, 90)])
    assert Scene([corner], units="pixels").tracks == (corner,)


INVALID_INPUTS = [
    (lambda: Track({3: (0.6, 0.1, 0.2, 0.3)}), "frame 3: (0.6, 0.1, 0.2, 0.3) has x1 < x0"),
    (lambda: Track({3: (0.6, 0.1, 0.2, 0.3)}), "width, height), write (0.6, 0.1, 0.8, 0.4)"),
    (lambda: Soft(0, 0.5, 1, 0.2), "Soft: (0, 0.5, 1, 0.2) has y1 < y0"),
    (lambda: Track({0: (0, np.nan, 1, 1)}), "y0 must be a number from -1,000,000 to 1,000,000"),
    (lambda: Track({0: (0, 0, np.inf, 1)}), "got inf"),
    (lambda: Track({0: (0, 0, "1", 1)}), "got '1'"),
    (lambda: Track({0: (0, 0, True, 1)}), "got True"),
    (lambda: Track({0: (0, 0, 1)}), "expected 4 numbers (x0, y0, x1, y1), got 3"),
    (lambda: Track({0: {0.1, 0.2, 0.3, 0.4}}), "frame 0: expected 4 numbers"),
    (lambda: Track({0.5: BOX}), "frame must be an integer (-1 is the last), got 0.5"),
    (lambda: Track({}), "needs a box on some frame"),
    (lambda: Track({0: None}), "needs a box on some frame"),
    (lambda: Track(dict.fromkeys(range(1001), BOX)), "at most 1,000 keys, got 1,001"),
    (lambda: Track({0: BOX}, path=[]), "path: expected 1 to 2,000 (x, y) points, got 0"),
    (lambda: Track({0: BOX}, path=np.zeros((2001, 2))), "points, got 2001"),
    (lambda: Track({0: BOX}, path=(0.5, 0.5)), "path: expected 2 numbers (x, y), got 0.5"),
    (
        lambda: Track({0: BOX, 5: None}, path=[(1, 1)]),
        "a track with a path cannot have a key of None",
    ),
    (lambda: Track({0: BOX}, phrase=" "), "phrase: expected a non-blank string"),
    (lambda: Track({0: BOX}, color=(255, 0, 0)), "color: r must be a number from 0 to 1, got 255"),
    (lambda: Scene([Track({0: BOX}, color=(1, 0, 0))] * 2), "tracks[1]: color (1.0, 0.0, 0.0)"),
    (lambda: Scene([{0: BOX}, {2: (8, 8, 40, 40)}]), "tracks[1]: frame 2: (8, 8, 40, 40) looks"),
    (lambda: Scene([Track({0: BOX}, [(20, 30)])]), "extent: (20, 30, 20, 30) looks like pixels"),
    (lambda: Scene([{0: Soft(*BOX)}], "pixels"), "(0.25, 0.25, 0.5, 0.5) looks like fractions"),
    (lambda: Scene([Track({0: (0, 0, 9, 9)}, [(0.5, 1)])], "pixels"), "looks like fractions"),
    (lambda: Scene([{0: BOX}] * 65), "at most 64 Tracks or dicts, got 65"),
    (lambda: Scene([], units="px"), "got 'px'"),
    (lambda: Scene([], canvas=(64, 64)), "canvas (64, 64) is for pixels"),
    (lambda: Scene([], "pixels", (64, 0)), "canvas: height must be a number from 1"),
    (lambda: Scene([], "pixels", (64, 1.5)), "canvas: expected integers"),
    (lambda: Scene([], margin="beta"), "must be a number from 0 to 1, got 'beta'"),
    (lambda: as_scene({0: BOX}), "tracks: expected a list"),
    (lambda: as_scene([BOX]), "tracks[0]: keys must be a dict from frame to box"),
]


@pytest.mark.parametrize(("construct", "message"), INVALID_INPUTS)
def test_invalid_input_is_rejected(construct, message):
    with pytest.raises(InputError, match=re.escape(message)):
        construct()


def test_scene_and_media_import_neither_torch_nor_av():
    code = "import sys, boxrt.scene, boxrt.media; print({'torch', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
