import json
import re
import tracemalloc
from pathlib import Path

import pytest

from boxrt.errors import InputError
from boxrt.scene import Scene, Soft, Track, schedule
from boxrt.scene.document import MAX_JSON_FIELDS, MAX_JSON_VALUES, MAX_TRACKS
from boxrt.scene.track import MAX_KEYS, MAX_PATH_POINTS, MAX_PHRASE_LENGTH

EXAMPLES = Path(__file__).parents[2] / "examples"

# A stored format: this file must remain readable.
VERSION_1 = """\
{
  "version": 1,
  "units": "pixels",
  "canvas": [640, 480],
  "margin": "random",
  "tracks": [
    {
      "phrase": "a piñata",
      "color": [1.0, 0.5, 0.0],
      "keys": [
        {"frame": 0, "xyxy": [10.0, 20.0, 110.0, 120.0]},
        {"frame": -1, "xyxy": [300.0, 0.0, 640.0, 480.0], "soft": true}
      ],
      "path": [[200.0, 400.0]]
    },
    {"keys": [{"frame": 2, "xyxy": [0.0, 0.0, 50.0, 50.0]}, {"frame": 9, "xyxy": null}]}
  ]
}
"""
KEYS = {0: (10, 20, 110, 120), -1: Soft(300, 0, 640, 480)}
SCENE = Scene(
    [Track(KEYS, [(200, 400)], "a piñata", (1, 0.5, 0)), Track({2: (0, 0, 50, 50), 9: None})],
    units="pixels",
    canvas=(640, 480),
    margin="random",
)


def test_version_1_is_read_and_written(tmp_path):
    assert Scene.from_json(VERSION_1) == SCENE
    assert SCENE.save(tmp_path / "scene.json").read_text("utf-8") == VERSION_1


def test_missing_fields_nulls_and_integral_floats_are_accepted():
    text = (
        '{"version": 1.0, "tracks": [{"keys": [{"frame": 2.0, "xyxy": [0,0,1,1]}], "path": null}]}'
    )
    assert Scene.from_json(text) == Scene([{2: (0, 0, 1, 1)}])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_windows_encodings_and_line_endings_are_accepted(tmp_path, encoding):
    path = tmp_path / "scene.json"
    path.write_text(VERSION_1, encoding, newline="\r\n")
    assert Scene.load(path) == SCENE


def test_decoded_text_may_start_with_bom():
    assert Scene.from_json("\ufeff" + VERSION_1) == SCENE


def test_field_names_and_enums_are_case_insensitive_but_phrases_keep_case():
    mixed_case = re.sub(r'"\w+"', lambda match: match[0].upper().replace("S", "s"), VERSION_1)
    assert Scene.from_json(mixed_case.replace('"PIXELs"', '" Pixels "')) == SCENE
    assert Scene.from_json(VERSION_1.replace("a pi", "A Pi")).tracks[0].phrase == "A Piñata"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2, "zoom": 3', "version 2 is newer than 1; upgrade boxrt"),
        ('"version": 1,', "", "version: Field required"),
        ('"version": 1', '"version": true', "version: Input should be a valid integer"),
        ('"soft"', '"sofft"', "tracks[0].keys[1].sofft: Extra inputs are not permitted"),
        ('"frame": 9', '"frame": 2', "tracks[1]: frame 2 has two keys"),
        ('"frame": 9', '"frame": 9, "frame": 8', "the field 'frame' occurs twice"),
        ('"frame": 9', '"frame": 9, "Frame": 8', "the field 'frame' occurs twice"),
        (', "xyxy": null', "", "tracks[1].keys[1].xyxy: Field required"),
        ("110.0", "NaN", "tracks[0]: frame 0: x1 must be a number"),
        ("640.0", "64.0", "tracks[0]: frame -1: (300, 0, 64, 480) has x1 < x0"),
        ("480],", "480]", "not valid JSON: Expecting ',' delimiter: line 5"),
        pytest.param("110.0", "9" * 4000, "x1 must be a number from", id="long integer"),
        (VERSION_1, "[]", 'expected {"version": 1'),
        pytest.param(VERSION_1, "[" * 100_000, "not valid JSON", id="deep"),
        pytest.param("[200.0, 400.0]", "[9, 9], " * 2000 + "[9, 9]", "at most 2000", id="long"),
    ],
)
def test_invalid_file_is_rejected(old, new, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Scene.from_json(VERSION_1.replace(old, new))


@pytest.mark.parametrize(
    ("template", "item"),
    [
        ('{"version": 1, "tracks": [], %s}', '"k":0'),
        ('{"version": 1, "tracks": [%s]}', "{}"),
        ('{"version": 1, "tracks": [{"keys": [%s]}]}', '{"frame":0}'),
        ('{"version": 1, "tracks": [{"keys": [], "path": [%s]}]}', "[0,0]"),
    ],
    ids=["fields", "tracks", "keys", "points"],
)
def test_oversized_document_is_rejected_before_parsing(template, item):
    text = template % ",".join([item] * 600_000)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="at most 1,000,000 JSON values and 300,000 fields"):
            Scene.from_json(text)
        assert tracemalloc.get_traced_memory()[1] < len(text)
    finally:
        tracemalloc.stop()


def test_largest_scene_is_within_json_limits():
    key = {"frame": 0, "xyxy": [0, 0, 1, 1], "soft": True}
    track = {"color": [0, 0, 0], "keys": [key] * MAX_KEYS, "path": [[0, 0]] * MAX_PATH_POINTS}
    text = json.dumps(track)
    # The phrase may consist of counted characters, and the other fields add fewer than 16.
    allowance = MAX_PHRASE_LENGTH + 16
    assert MAX_TRACKS * (sum(map(text.count, ",[{")) + allowance) <= MAX_JSON_VALUES
    assert MAX_TRACKS * (text.count(":") + allowance) <= MAX_JSON_FIELDS


def test_unknown_fields_are_not_enumerated():
    with pytest.raises(InputError, match="starts with 'k0' has 1,000 fields, and the limit is 32"):
        Scene.from_json(json.dumps({f"k{index}": 0 for index in range(1000)}))
    tracks = [{"keys": [{"frame": 0}] * 9, "path": [["x"]] * 9}] * 9
    with pytest.raises(InputError) as error:
        Scene.from_json(json.dumps({"version": 1, "tracks": tracks}))
    assert re.findall(r"tracks\S+", str(error.value)) == [
        "tracks[0].keys[0].xyxy:",
        "tracks[0].path[0][0]:",
    ]


@pytest.mark.parametrize("count", [1, 2])
def test_long_field_name_is_truncated_in_error(count):
    with pytest.raises(InputError, match="kkk") as error:
        Scene.from_json("{" + f'"{"k" * 10_000}": 0, ' * count + '"version": 1, "tracks": []}')
    assert len(str(error.value)) < 200


def test_read_error_includes_file_name(tmp_path):
    path = tmp_path / "scene.json"
    with pytest.raises(InputError, match=r"scene\.json: No such file"):
        Scene.load(path)
    path.write_text(VERSION_1, "cp1252")
    with pytest.raises(InputError, match=r"scene\.json: not Unicode text .* save it as UTF-8"):
        Scene.load(path)
    with path.open("wb") as file:
        file.truncate(32 * 2**20 + 1)
    with pytest.raises(InputError, match="at most 32 MiB"):
        Scene.load(path)


@pytest.mark.parametrize("name", ["end_box", "entering", "growing", "path", "two_objects"])
def test_examples_constrain_every_frame(name):
    scene = Scene.load(EXAMPLES / f"{name}.json")
    assert schedule(scene, 16, image_size=(64, 64)).active.all()
