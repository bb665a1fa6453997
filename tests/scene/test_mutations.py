"""Property-based tests: a mutated file gives a valid scene or an `InputError`.

Set BOXRT_MUTATION_EXAMPLES to run more examples of each format.
"""

import os
import re

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from boxrt.errors import InputError
from boxrt.scene import Scene, Soft, Track, schedule
from boxrt.scene.importers import read_tracks

EXAMPLE_COUNT = int(os.environ.get("BOXRT_MUTATION_EXAMPLES", "30"))


def repeat_row(template):
    rows = [(frame, id) for frame in range(1, 4) for id in (1, 2)]
    return "".join(template.format(frame=frame, id=id, x=10 * frame) + "\n" for frame, id in rows)


KEYS = {0: (10, 20, 110, 120), 2: (90, 20, 190, 120), -1: Soft(30, 0, 640, 480)}
TRACKS = [Track(KEYS, [(200, 400)], "a dog", (1, 0, 0)), Track({1: (0, 0, 50, 50), 3: None})]
FILES = {
    "scene.json": Scene(TRACKS, "pixels", (640, 480), "random").to_json(),
    "mot.txt": repeat_row("{frame},{id},{x},21.5,80,60,1,1,0.5"),
    "boxmot.txt": repeat_row("{frame} {id} {x} 21 80 60 0 16 -1"),
    "kitti.txt": repeat_row("{frame} {id} Car 0 0 -1.4 {x} 50 180 110 1.5 1.7 4.1 -2 1.6 14 -1.5"),
    "supervision.csv": "x_min,y_min,x_max,y_max,confidence,tracker_id,class_name,frame_index\n"
    + repeat_row("{x},50.0,180.0,110.0,0.8,{id},dog,{frame}"),
    "spreadsheet.csv": "Tracks\nframe;id;x;y;w;h;conf\n" + repeat_row("{frame};{id};{x},5;9;9;9;1"),
    "cvat.xml": """<?xml version="1.0" encoding="utf-8"?>
<annotations><meta><project><tasks><task>
<id>1</id><size>4</size><start_frame>0</start_frame><frame_filter>step=1</frame_filter>
<original_size><width>640</width><height>360</height></original_size>
</task></tasks></project></meta>
<track id="0" label="dog" task_id="1">
<box frame="0" outside="0" xtl="10" ytl="50" xbr="80" ybr="110" rotation="30"/>
<box frame="2" outside="1" xtl="20" ytl="50" xbr="90" ybr="110"/>
</track>
<track id="1" label="ball" task_id="1">
<ellipse frame="0" cx="50" cy="40" rx="20" ry="5"/>
<polygon frame="1" points="10,50;30.5,5;20,60"/>
<mask frame="3" left="5" top="6" width="30" height="40"/>
</track>
</annotations>""",
}
REPLACEMENTS = [
    *["0", "1", "2", "-1", "-0", "0.5", "-5", "1e-320", "999999", "1e6", "1e308", "1e999"],
    *["9007199254740993", "9" * 400, "NaN", "Infinity", "null", "true", "[]", "{}", '""'],
    *["", " ", ",", ";", "\t", "\n", "\r", '"', "#", "<", "&", "\0", "\ufeff", "\\ud800", "é", "²"],
]
INDICES = st.integers(0, 2**10)


@st.composite
def mutate(draw, text):
    """Edit a few values, punctuation marks or lines, and then encode or truncate the result."""
    for _ in range(draw(st.integers(1, 3))):
        pattern = draw(st.sampled_from([r"(-?\d[\d.]*)", r"(\w+)", r"(\W)", r"(.*\n)"]))
        parts = re.split(pattern, text)
        if tokens := parts[1::2]:
            index = draw(INDICES) % len(tokens)
            replacements = REPLACEMENTS, tokens, ["", tokens[index] * 2]
            parts[2 * index + 1] = draw(st.one_of(*map(st.sampled_from, replacements)))
            text = "".join(parts)
    data = text.encode(
        draw(st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"])), "replace"
    )
    return data[: draw(st.sampled_from([None] * 7 + [draw(INDICES)]))]


def load_scene(path):
    if path.suffix == ".json":
        return Scene.load(path)
    return Scene.from_recording(read_tracks(path), source_fps=4, fps=8, num_frames=8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_mutated_file_gives_valid_scene_or_input_error(tmp_path, name):
    path = tmp_path / name
    path.write_text(FILES[name], encoding="utf-8")
    assert len(load_scene(path).tracks) == 2

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=EXAMPLE_COUNT,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(mutate(FILES[name]))
    def check_mutation(data):
        path.write_bytes(data)
        try:
            scene = load_scene(path)
            boxes = schedule(scene, 8, image_size=(640, 480)).boxes
        except InputError:
            return
        assert Scene.from_json(scene.to_json().encode()) == scene
        assert np.all((boxes[..., :2] >= 0) & (boxes[..., :2] <= boxes[..., 2:]))
        assert np.all(boxes <= 1)

    check_mutation()
