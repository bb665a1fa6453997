import gzip
import io
import re
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from boxrt.errors import InputError
from boxrt.scene import Scene, Track
from boxrt.scene.importers import read_detections, read_tracks

EXAMPLES = Path(__file__).parents[2] / "examples"
SAME_FPS = {"source_fps": 4, "fps": 4, "num_frames": 5}

MOT = """\
1,7,11,21,10.5,20,1,-1,-1,-1
2,7,12,21,10.5,20,1,-1,-1,-1
3,7,13,21,10.5,20,0,-1,-1,-1
4,7,14,21,10.5,20,1,-1,-1,-1
2,3,51,51,5,5,0.9,-1,-1,-1
"""
HEADER = "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n"
TRACKS = [
    {1: (50, 50, 55, 55), 2: None},
    {0: (10, 20, 20.5, 40), 1: (11, 20, 21.5, 40), 2: None, 3: (13, 20, 23.5, 40), 4: None},
]
DOG = "dog", [(100 + 10 * index, 50, 180 + 10 * index, 110) for index in range(4)]
BALL = "ball", [(400, 200 + 5 * index, 440, 240 + 5 * index) for index in range(4)]
SIZE_XML = "<original_size><width>640</width><height>480</height></original_size>"


@pytest.fixture
def write_file(tmp_path):
    def write(text, name="gt.txt"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def raises_input_error(message):
    return pytest.raises(InputError, match=re.escape(message))


def make_mot_rows(frames, id=1):
    """Return MOT rows of an object whose left edge equals the frame index."""
    return "".join(f"{frame},{id},{frame},11,10,10\n" for frame in frames)


def get_left_edges(scene):
    return {frame: key and key[0] for frame, key in scene.tracks[0].keys.items()}


def make_cvat_box(frame, left, attributes=""):
    return f'<box frame="{frame}" xtl="{left}" ytl="10" xbr="{left + 20}" ybr="20" {attributes}/>'


def make_cvat_xml(shapes, meta=f"<task>{SIZE_XML}</task>"):
    track = f'<track id="0" label="dog">{shapes}</track>'
    return f'<?xml version="1.0"?>\n<annotations><meta>{meta}</meta>{track}</annotations>'


def make_detections(boxes, ids, names=None):
    data = {} if names is None else {"class_name": np.array(names)}
    return SimpleNamespace(xyxy=np.float32(boxes), tracker_id=ids, data=data)


def test_mot_is_one_based_and_ignores_flag_0(write_file):
    assert Scene.from_mot(write_file(MOT), **SAME_FPS) == Scene(TRACKS, "pixels")


def test_recording_returns_boxes_by_frame_and_object(write_file):
    recording = read_tracks(write_file(MOT))
    assert (recording.ids, recording.labels, recording.size) == ((3, 7), (None, None), None)
    assert_array_equal(
        recording.boxes_at([0, 1, 2, 9])[..., 0], [[np.nan, 10], [50, 11], *[[np.nan] * 2] * 2]
    )


MOT_VARIANTS = {
    "bom": MOT.encode("utf-8-sig"),
    "utf-16": MOT.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "cr": MOT.replace("\n", "\r"),
    "padded": "\n" + MOT.replace(",", " , ").replace("\n", " \n\n,,,\n"),
    "spaces": MOT.replace(",", "  "),
    "semicolons": MOT.replace(",", ";"),
    "decimal commas": MOT.replace(",", ";").replace(".", ","),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', MOT),
    "header": "Café, day 2\n".encode("cp1252") + (HEADER.upper() + MOT + "# end\n").encode(),
    "reordered": "".join(",".join(r.split(",")[::-1]) + "\n" for r in (HEADER + MOT).split()),
    "numpy header": ("# " + HEADER + MOT).replace(",", " "),
    "long comments": "# a comment that has many words\n".join(["", MOT.replace(",", " "), ""]),
    "appended with header": (HEADER + MOT) * 2,
    "six columns": re.sub(r",[\d.]+,-1,-1,-1", "", re.sub(r"3,7,.*\n", "", MOT)),
}


@pytest.mark.parametrize("variant", MOT_VARIANTS)
def test_mot_format_variants_are_accepted(write_file, variant):
    recording = read_tracks(write_file(MOT_VARIANTS[variant], "GT.CSV"))
    assert Scene.from_recording(recording, **SAME_FPS) == Scene(TRACKS, "pixels")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            make_mot_rows([1, 2], id=-1),
            "gt.txt: every id is -1 or empty, as in a detector's det.txt",
        ),
        (MOT.replace("2,3,", "2,,"), "gt.txt: line 5: id must be a number"),
        (MOT.replace("2,3,", "#N/A,3,"), "id 3: line 5: frame must be a number"),
        (MOT.replace("0.9", "high"), "line 5: score must be a number, got 'high'"),
        (MOT.replace("2,3,", "2.5,3,"), "line 5: frame is 2.5; it must be an integer"),
        (MOT.replace("2,3,", "2,7,"), "id 7 has two boxes on frame 2"),
        (MOT.replace("5,5,", "-5,5,"), "line 5: width is -5"),
        (MOT.replace("51,51", "nan,51"), "line 5: left is nan"),
        (MOT.replace("51,51", "51,n/a"), "line 5: top must be a number such as 1234.5"),
        (MOT.replace("10.5", "10,5"), "line 1: expected 6 to 10 columns"),
        (MOT + "5,7,15\n", "line 6: expected 6 to 10 columns"),
        ("1;7;1.011;21;10,5;20\n", "remove the thousands separators"),
        ("frame,id,x1,y1,x2,area\n" + make_mot_rows([1]), "has no width column"),
        ("frame,id,x1,y1,x2,y2\n" + make_mot_rows([1]), "has right < left or bottom < top"),
        ("1,7,11,21,10,20,0,1,0.5\n", "every row has the flag 0 (ignore)"),
        (
            make_mot_rows([1, 2]).replace("\n", ",0\n") + "3,1,3,11,10,10,1",
            "column 7 is 0 on 2 of 3",
        ),
        ("x_min,y_min,x_max,y_max,confidence,tracker_id\n10,10,20,20,0.5,1", "custom_data="),
        ("x_min,y_min,x_max,y_max,tracker_id,frame\n10,10,20,20,,0", "through a tracker"),
        ("frame,id,x,y,w,h,label\n1,1,9,9,9,9,café".encode("cp1252"), "is not UTF-8"),
        ("1,7,0.1,0.2,0.3,0.4\n", "looks like fractions"),
        (HEADER, "no line is a MOTChallenge row"),
    ],
    ids=lambda value: repr(value[-20:]),
)
def test_invalid_mot_file_is_rejected(write_file, text, message):
    with raises_input_error(message):
        Scene.from_mot(write_file(text), **SAME_FPS)


@pytest.mark.parametrize(
    ("frames", "expected"),
    [
        ([1, 2, 3, 6, 7], {0: 0, 1: 1, 2: 2, 3: None, 5: 5, 6: 6, 7: None}),
        ([1, 6, 11], {frame: frame for frame in range(11)}),
        ([1, 3, 5, 11], {0: 0, 1: 1, 2: 2, 3: 3, 4: 4, 5: None, 10: 10}),
        ([1, 3, 11], {frame: frame for frame in range(11)}),
    ],
    ids=["a gap", "every fifth", "every other, with a gap", "sparse frames"],
)
def test_unannotated_frames_are_distinguished_from_gaps(write_file, frames, expected):
    assert (
        get_left_edges(
            Scene.from_mot(write_file(make_mot_rows(frames)), source_fps=4, num_frames=11)
        )
        == expected
    )


def test_text_column_may_precede_box_columns(write_file):
    table = write_file(",frame,track_id,class,x,y,w,h\n0,1,7,dog,11,21,30,40\n", "pandas.csv")
    assert read_tracks(table).boxes_at([0]).tolist() == [[[10, 20, 40, 60]]]


def test_object_missing_from_annotated_frame_is_absent(write_file):
    path = write_file(make_mot_rows([1, 7]) + make_mot_rows([1, 4, 7], id=2))
    assert get_left_edges(Scene.from_mot(path, source_fps=4, num_frames=7)) == {0: 0, 1: None, 6: 6}


def test_resampling_preserves_source_speed(write_file):
    path = write_file(make_mot_rows(range(1, 30)))
    scene = Scene.from_mot(path, source_fps=30, start=11, canvas=np.array([99, 50]))
    assert (get_left_edges(scene), scene.canvas) == ({0: 10, 1: 17.5, 2: 25, 3: None}, (99, 50))
    upsampled = Scene.from_mot(path, source_fps=4, fps=8, num_frames=3)
    assert get_left_edges(upsampled) == {0: 0, 1: 0.5, 2: 1}


def test_ids_select_and_order_tracks_and_phrases_label_them(write_file):
    scene = Scene.from_mot(write_file(MOT), ids=np.array([7, 3]), phrases={3: "a cat"}, **SAME_FPS)
    assert scene.tracks == (Track(TRACKS[1]), Track(TRACKS[0], phrase="a cat"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "at most 64 objects, got 65 on frames 1 to 16; set ids to some of 1, 2, 3, 4, 5, 6,"),
        ({"ids": [1, 70]}, "ids: 70 lies on frames 50 to 51; the video's frames 1 to 16 show 1, 2"),
        ({"ids": [99]}, "ids: 99 is not in the source"),
        ({"ids": []}, "ids: List should have at least 1 item"),
        ({"ids": [1], "phrases": {2: "a cat"}}, "phrases: 2 is not one of the ids [1]"),
        ({"start": 0}, "start: got 0, but this source counts frames from 1"),
        ({"start": 60}, "taken from frames 60 to 75; the boxes lie on frames 1 to 51"),
        ({"source_fps": None}, "source_fps: Field required"),
        ({"source_fps": float("nan")}, "source_fps: "),
        ({"frames": 8}, "frames: Extra inputs"),
    ],
)
def test_invalid_import_options_are_rejected(write_file, options, message):
    path = write_file(
        "".join(make_mot_rows([1, 2], id) for id in range(1, 66)) + make_mot_rows([50, 51], 70)
    )
    with raises_input_error(message):
        Scene.from_mot(path, **{"source_fps": 4} | options)


def test_import_takes_as_many_objects_as_a_scene(write_file):
    path = write_file("".join(make_mot_rows([1], id) for id in range(64)))
    assert len(Scene.from_mot(path, **SAME_FPS).tracks) == 64


def format_rows(template, objects=(DOG, BALL)):
    """Return a row for each object on each of four frames. `x` and `y` count from 1."""
    rows = []
    for index in range(4):
        for id, (label, boxes) in enumerate(objects, 1):
            x0, y0, x1, y1 = boxes[index]
            fields = {"x": x0 + 1, "y": y0 + 1, "w": x1 - x0, "h": y1 - y0, "box": boxes[index]}
            rows.append(template.format(index=index, frame=index + 1, id=id, label=label, **fields))
    return "\n".join(rows) + "\n"


MOT_ROW = "{frame},{id},{x},{y},{w},{h}"
CORNERS = "{box[0]:.1f},{box[1]:.1f},{box[2]:.1f},{box[3]:.1f}"
KITTI_ROW = f"{{index}},{{id}},{{label}},0,0,-1.4,{CORNERS},1.5,1.7,4.1,-2.5,1.6,14.0,-1.5"
DONT_CARE_ROW = "0,-1,DontCare,-1,-1,-10,20,300,50,340,-1000,-1000,-1000,-10,-1,-1,-1\n"
SUPERVISION_CSV = (
    "x_min,y_min,x_max,y_max,class_id,confidence,tracker_id,class_name,frame_index\n"
    + format_rows(CORNERS + ",16,0.0,{id},{label},{index}")
)
BOXMOT = format_rows(MOT_ROW + ",0,16,-1").replace(",", " ")
UNLABELED_TABLES = {
    "frames from 0": format_rows("{index},{id},{x},{y},{w},{h},0.9,-1,-1,-1"),
    "written twice": format_rows(MOT_ROW + ",0.9,-1,-1,-1") * 2,
    "unconfirmed rows": format_rows(MOT_ROW) + "1,-1,9,9,9,9\n1,-1,5,5,-5,5\n",
    "integer scores": BOXMOT,
    "one full score": BOXMOT.replace(" 0 16", " 1 16", 1),
    "mostly full scores": BOXMOT.replace(" 0 16", " 1 16", 7),
    "zeros throughout": format_rows(MOT_ROW + ",0,0,0,0"),
    "score rounded to 0": format_rows(MOT_ROW + ",0.50,-1,-1,-1").replace("0.50", "0.00", 1),
    "NaN scores": format_rows(MOT_ROW + ",nan,-1,-1,-1"),
    "numpy floats": format_rows("{frame:e} {id:e} {x:e} {y:e} {w:e} {h:e}"),
    "ignored object": format_rows(MOT_ROW + ",1,1,1") + "1,3,9,9,9,9,0,7,0.5\n" * 9,
    "corner header": "frame,id,x1,y1,x2,y2,class\n" + format_rows("{frame},{id}," + CORNERS + ",3"),
}
LABELED_TABLES = {
    "kitti": (DONT_CARE_ROW + format_rows(KITTI_ROW)).replace(",", " "),
    "kitti results": format_rows(KITTI_ROW + ",0.0").replace(",", " "),
    "supervision": SUPERVISION_CSV,
    "supervision, frame": SUPERVISION_CSV.replace("frame_index", "frame"),
    "supervision, untracked": SUPERVISION_CSV + "9,9,20,20,1,0.5,-1,cat,0\n9,9,20,20,1,0.5,,cat,0",
    "supervision, spreadsheet": SUPERVISION_CSV.replace(",", ";").replace(".", ","),
    "semicolon in a cell": SUPERVISION_CSV.replace(",16,", ",a;b,"),
}


@pytest.mark.parametrize("name", UNLABELED_TABLES | LABELED_TABLES)
def test_every_box_of_tool_output_is_imported(write_file, name):
    recording = read_tracks(write_file((UNLABELED_TABLES | LABELED_TABLES)[name]))
    expected = [
        Track(dict(enumerate(boxes)), phrase=label if name in LABELED_TABLES else None)
        for label, boxes in (DOG, BALL)
    ]
    assert Scene.from_recording(recording, source_fps=4, num_frames=4) == Scene(expected, "pixels")


def test_supervision_csv_matches_from_detections_across_empty_frames(write_file):
    header, *rows = SUPERVISION_CSV.splitlines(keepends=True)
    frames = [make_detections(np.empty((0, 4)), None)] * 4
    frames[1], frames[3] = (make_detections([DOG[1][index]], [1], ["dog"]) for index in (1, 3))
    scene = Scene.from_mot(write_file(header + rows[2] + rows[6]), **SAME_FPS)
    assert scene == Scene.from_detections(frames, **SAME_FPS)


def test_start_uses_numbering_of_file_that_counts_from_0(write_file):
    scene = Scene.from_mot(write_file(make_mot_rows([0, 1, 2])), start=1, **SAME_FPS)
    assert get_left_edges(scene) == {0: 0, 1: 1, 2: None}


def test_frame_with_only_unconfirmed_rows_is_a_gap(write_file):
    path = write_file(make_mot_rows([1, 3]) + make_mot_rows([2], id=-1))
    assert get_left_edges(Scene.from_mot(path, **SAME_FPS)) == {0: 0, 1: None, 2: 2, 3: None}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("2,2,9,9,9,9\n2,2,8,8,8,8", "id 2 has two boxes on frame 2"),
        ("2,2,9,9,-9,9", "id 2: line 3: width is -9"),
        ("2,2,9", "id 2: line 3: expected 6 to 10 columns"),
        ("?,2,9,9,9,9\n90,2,9,9,9,9", "id 2: line 3: frame must be a number"),
    ],
)
def test_invalid_table_track_is_an_error_only_if_selected(write_file, rows, message):
    path = write_file(make_mot_rows([1, 2]) + rows)
    assert get_left_edges(Scene.from_mot(path, ids=[1], **SAME_FPS)) == {0: 0, 1: 1, 2: None}
    with raises_input_error(message):
        Scene.from_mot(path, ids=[2], **SAME_FPS)
    with pytest.raises(InputError, match=re.escape(message) + ".* set ids to 1$"):
        Scene.from_mot(path, **SAME_FPS)


def test_invalid_row_is_an_error_only_if_a_frame_depends_on_it(write_file):
    recording = read_tracks(write_file(make_mot_rows([1, 2, 4]) + "3,1,9,9,-9,9"))
    assert recording.boxes_at([0.5, 1, 3])[:, 0, 0].tolist() == [0.5, 1, 3]
    for frame in 1.5, 2, 2.5:
        with raises_input_error("line 4: width is -9"):
            recording.boxes_at([frame])


def make_zip(name):
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        archive.writestr(name, "")
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("16 0.218750 0.222222 0.125000 0.166667\n", "a.txt", "YOLO labels, which hold no frame"),
        ("16 0.21875 0.222222 0.125 1 1\n".encode("utf-16"), "a.txt", "Scene.from_detections"),
        ("0 0.5 0.5 0.25 0.25 0.91 7\r\n", "a.txt", "YOLO labels"),
        ("Car 0.00 0 -1.5 9 9 20 20 1.5 1.7 4.1 -2.5 1.6 14 -1.5", "a.txt", "KITTI object labels"),
        ("52 1005 1 375 1242 WSV:2d;1O10000O1\n", "a.txt", "MOTS text"),
        ('0 788 399 815 443 0 1 0 0 "Biker"\n', "a.txt", "Stanford Drone"),
        ("198,214,34,81\r\n197,214,34,81\r\n", "a.txt", "single-object ground truth"),
        ("[Sequence]\nname=MOT17-02\n", "seqinfo.ini", "MOTChallenge's seqinfo.ini"),
        ('<?xml version="1.0"?>\n<annotation><object/></annotation>', "a.xml", "Pascal VOC"),
        ('<sequence name="MVI_20011"/>', "a.xml", "UA-DETRAC"),
        ('{"images": [], "annotations": []}', "a.json", "COCO JSON"),
        ('[{"x_min": 1, "tracker_id": 1}]', "a.json", "supervision's JSONSink"),
        ('[{"result": [{"type": "videorectangle"}]}]', "a.json", "Label Studio"),
        (Scene([{0: (0, 0, 1, 1)}]).to_json(), "a.json", "a boxrt scene"),
        ('{"boxes": []}', "a.txt", "looks like JSON"),
        (make_zip("annotations.xml"), "a.zip", "unzip it"),
        (make_zip("[Content_Types].xml"), "a.csv", "an Excel workbook"),
        (bytes.fromhex("d0cf11e0a1b11ae1"), "a.xls", "an Excel 97 workbook"),
        (gzip.compress(MOT.encode()), "gt.txt.gz", "a gzip archive"),
        (np.lib.format.magic(1, 0), "a.npy", "a NumPy array"),
    ],
    ids=lambda value: repr(value[:12]) if isinstance(value, str) else "bytes",
)
def test_unsupported_format_is_named(write_file, content, name, message):
    with raises_input_error(message):
        read_tracks(write_file(content, name))


def add_cvat_tracks(xml, tracks, label="ball"):
    elements = (f'<track id="{id}" label="{label}">{shapes}</track>' for id, shapes in tracks)
    return xml.replace("</annotations>", "".join(elements) + "</annotations>")


def make_cvat_shapes(frames, step=1):
    """Return tracks as CVAT exports boxes that were drawn in Shape mode."""
    return [
        (id, make_cvat_box(frame, 10) + make_cvat_box(frame + step, 10, 'outside="1"'))
        for id, frame in enumerate(frames, 1)
    ]


@pytest.mark.parametrize(
    ("tracks", "message"),
    [
        ([(1, '<skeleton frame="0"><points points="1,2"/></skeleton>')], "a <skeleton> does not"),
        ([(1, make_cvat_box(1, 10) + make_cvat_box(1, 20))], "id 1 has two boxes on frame 1"),
        ([(1, make_cvat_box(1, 10) + make_cvat_box(1, 10, 'outside="1"'))], "has two boxes"),
        ([(1, make_cvat_box("one", 10))], "track 1: frame must be a number"),
        ([(1, make_cvat_box(0, 10)), (1, make_cvat_box(1, 10))], "two tracks have the id 1"),
        (make_cvat_shapes([0, 1]), "track 1: the boxes were drawn as shapes"),
    ],
)
def test_invalid_cvat_track_is_an_error_only_if_selected(write_file, tracks, message):
    xml = make_cvat_xml(make_cvat_box(0, 10) + make_cvat_box(4, 50))
    expected = Scene.from_cvat(write_file(xml), **SAME_FPS)
    path = write_file(add_cvat_tracks(xml, tracks))
    assert Scene.from_cvat(path, ids=[0], **SAME_FPS) == expected
    with pytest.raises(InputError, match=re.escape(message) + ".* set ids to 0$"):
        Scene.from_cvat(path, **SAME_FPS)


def test_repeated_cvat_outside_row_counts_once(write_file):
    exits = make_cvat_box(2, 30, 'outside="1"') + make_cvat_box(2, 31, 'outside="1"')
    scene = Scene.from_cvat(write_file(make_cvat_xml(make_cvat_box(0, 10) + exits)), **SAME_FPS)
    assert get_left_edges(scene) == {0: 10, 1: 20, 2: None}


@pytest.mark.parametrize(("step", "source_fps"), [(1, 4), (1, 30), (5, 30)])
def test_object_drawn_as_cvat_shapes_is_rejected(write_file, step, source_fps):
    xml = make_cvat_xml("", f"<task><frame_filter>step={step}</frame_filter></task>")
    shapes = [
        *make_cvat_shapes(range(0, 15 * step, step), step),
        (16, make_cvat_box(15 * step, 10)),
    ]
    with raises_input_error("drawn as shapes, so each lasts one frame; draw each object in Track"):
        Scene.from_cvat(write_file(add_cvat_tracks(xml, shapes)), source_fps=source_fps)


def test_cvat_shapes_on_one_frame_are_distinct_objects(write_file):
    path = write_file(add_cvat_tracks(make_cvat_xml(""), make_cvat_shapes([0, 0, 0])))
    assert len(Scene.from_cvat(path, **SAME_FPS).tracks) == 3


def test_invalid_detection_is_an_error_only_if_selected():
    frames = [make_detections([(10, 10, 20, 20), (50, 50, 9, 9), (9, 9, np.nan, 9)], [1, 2, -1])]
    assert get_left_edges(Scene.from_detections(frames, ids=[1], **SAME_FPS)) == {0: 10, 1: None}


def test_cvat_interpolates_and_outside_row_starts_gap(write_file):
    shapes = make_cvat_box(4, 90) + make_cvat_box(0, 10) + make_cvat_box(2, 30, 'outside="1"')
    scene = Scene.from_cvat(write_file(make_cvat_xml(shapes)), **SAME_FPS)
    assert get_left_edges(scene) == {0: 10, 1: 20, 2: None, 4: 90}
    assert (scene.canvas, scene.tracks[0].phrase) == ((640, 480), "dog")


def test_cvat_job_starts_at_its_start_frame(write_file):
    shapes = (
        make_cvat_box(100, 10, 'keyframe="1"')
        + make_cvat_box(101, 17, 'keyframe="0"')
        + make_cvat_box(102, 20)
    )
    path = write_file(make_cvat_xml(shapes, f"<job><start_frame>100</start_frame></job>{SIZE_XML}"))
    scene = Scene.from_cvat(path, **SAME_FPS)
    assert (get_left_edges(scene), scene.canvas) == ({0: 10, 1: 17, 2: 20, 3: None}, (640, 480))


def test_cvat_project_task_has_its_own_frame_numbers_and_size(write_file):
    tasks = tracks = ""
    for id, subset, first in (1, "test", 0), (2, "train", 0), (3, "train", 100):
        tasks += (
            f"<task><id>{id}</id><name>take {id}</name><size>50</size><subset>{subset}</subset>"
            f"<frame_filter>step=2</frame_filter>{SIZE_XML.replace('640', f'{id}00')}</task>"
        )
        tracks += f'<track id="{id}" task_id="{id}">{make_cvat_box(first, 10 * id)}</track>'
    meta = f"<meta><project><tasks>{tasks}</tasks></project></meta>"
    path = write_file(f"<annotations>{meta}{tracks}</annotations>")
    for task, id in (2, 2), ("take 3", 3):
        scene = Scene.from_cvat(path, task=task, **SAME_FPS)
        assert (get_left_edges(scene), scene.canvas) == ({0: 10 * id, 1: None}, (100 * id, 480))
    with raises_input_error("one of this project's videos: 1 (take 1), 2 (take 2), 3 (take 3)"):
        Scene.from_cvat(path, **SAME_FPS)


@pytest.mark.parametrize(
    ("shape", "bounds"),
    [
        (make_cvat_box(0, 10, 'rotation="90"'), (15, 5, 25, 25)),
        (
            make_cvat_box(0, 10, 'rotation="315"'),
            15 / 2**0.5 * np.array([-1, -1, 1, 1]) + (20, 15, 20, 15),
        ),
        ('<ellipse frame="0" cx="50" cy="40" rx="20" ry="5" rotation="90"/>', (45, 20, 55, 60)),
        ('<polygon frame="0" points="10,50;30.5,5;20,60"/>', (10, 5, 30.5, 60)),
        ('<mask frame="0" rle="0, 12" left="5" top="6" width="3" height="4"/>', (5, 6, 8, 10)),
    ],
)
def test_cvat_shapes_convert_to_axis_aligned_boxes(write_file, shape, bounds):
    assert_allclose(
        read_tracks(write_file(make_cvat_xml(shape), "a.xml")).boxes_at([0])[0, 0], bounds
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_cvat_format_variants_are_accepted(write_file, encoding):
    canonical = make_cvat_xml(make_cvat_box(0, 10) + make_cvat_box(3, 40, 'outside="1"'))
    variant = canonical.replace("<box frame", "\r\n\r\n<Box FRAME").replace('"1"', '" True "')
    recording = read_tracks(write_file(variant.encode(encoding), "A.XML"))
    assert Scene.from_recording(recording, **SAME_FPS) == Scene.from_cvat(
        write_file(canonical), **SAME_FPS
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            '<annotations><image id="0"/></annotations>',
            '"CVAT for images", which has no tracks, and the boxes must be tracks',
        ),
        (make_cvat_xml(""), "found no <track>"),
        ("<html><body/></html>", "found no <track>"),
        (
            make_cvat_xml('<points frame="2" points="1,2"/>'),
            "track 0: frame 2: a <points> does not outline",
        ),
        (
            make_cvat_xml(make_cvat_box(0, 10) + make_cvat_box(0, 20)),
            "id 0 has two boxes on frame 0",
        ),
        (
            make_cvat_xml(make_cvat_box(0, 10).replace("xbr", "w")),
            "track 0: frame 0: xbr is missing",
        ),
        (make_cvat_xml(make_cvat_box(0, 10).replace('"30"', '"3"')), "xbr is less than xtl"),
        (
            make_cvat_xml(make_cvat_box(0, 10).replace('"30"', '"nan"')),
            "xbr is nan; it must be from",
        ),
        (make_cvat_xml(make_cvat_box(0, 10, 'outside="no"')), "outside must be 0 or 1, got 'no'"),
        (make_cvat_xml(make_cvat_box(0, 10))[:-5], "not valid XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a>&b;</a>', "it declares XML entities"),
    ],
    ids=lambda value: value[-20:],
)
def test_invalid_cvat_file_is_rejected(write_file, text, message):
    with raises_input_error(message):
        Scene.from_cvat(write_file(text), **SAME_FPS)


def test_detections_use_majority_class_and_skip_unconfirmed_boxes():
    a, b = (10, 10, 20, 20), (30, 30, 50, 50)
    frames = [
        make_detections([a, b], [5, -1], ["cat", "ball"]),
        make_detections([b], [5], ["dog"]),
        make_detections(np.empty((0, 4)), None),
        make_detections([a], [5], ["dog"]),
    ]
    [track] = Scene.from_detections(iter(frames), **SAME_FPS).tracks
    assert track == Track({0: a, 1: b, 2: None, 3: a, 4: None}, phrase="dog")
    assert read_detections([SimpleNamespace(xyxy=[a], tracker_id=[0])]).labels == (None,)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([make_detections([(1, 1, 9, 9)], None)], "detections[0]: tracker_id is missing"),
        (make_detections([(1, 1, 9, 9)], [1]), "pass a list with one for each frame"),
        ([[(1, 1, 9, 9)]], "detections[0]: got a list; pass Detections"),
        ([make_detections([(1, 1, 9, 9)], [1, 2])], "expected xyxy [n, 4]"),
        ([make_detections([(50, 50, 9, 9)], [1])], "if this is (x, y, width, height)"),
        ([], "there are no boxes to import"),
    ],
)
def test_invalid_detections_are_rejected(frames, message):
    with raises_input_error(message):
        Scene.from_detections(frames, **SAME_FPS)


def test_oversized_and_unreadable_files_are_rejected(write_file, tmp_path):
    with raises_input_error("more than 2,000,000 lines"):
        read_tracks(write_file("\n" * 2_000_001))
    with raises_input_error("more than 4,000,000 tags"):
        read_tracks(write_file("<" * 4_000_001, "a.xml"))
    with raises_input_error("more than 20,000 objects"):
        read_tracks(write_file("".join(make_mot_rows([1], id) for id in range(20_001))))
    with (tmp_path / "gt.txt").open("wb") as stream:
        stream.truncate(128 * 2**20 + 1)
    with raises_input_error("larger than 128 MiB"):
        read_tracks(tmp_path / "gt.txt")
    with raises_input_error("absent.txt: No such file"):
        read_tracks(tmp_path / "absent.txt")
    with raises_input_error("tracks.pkl: .pkl is not a track format"):
        read_tracks(write_file(MOT, "tracks.pkl"))


@pytest.mark.parametrize(
    "text",
    [MOT, HEADER + MOT, MOT_VARIANTS["utf-16"], make_cvat_xml(""), SUPERVISION_CSV],
    ids=range(5),
)
def test_loading_track_file_as_scene_suggests_import(write_file, text):
    with raises_input_error("convert it with `boxrt import"):
        Scene.load(write_file(text))


def test_cli_takes_defaults_from_model(run_cli, write_file, tmp_path):
    source, output = write_file(make_mot_rows(range(1, 99))), tmp_path / "scene.json"
    for flags, frame_count, fps in [
        ([], 16, 4),
        (["--model", "shapes"], 16, 8),
        (["--model", "zeroscope", "--fps", "16"], 24, 16),
        (["--model", "shapes", "--frames", "3"], 3, 8),
    ]:
        assert run_cli("import", source, "--source-fps", 16, *flags, "-o", output)[0] == 0
        expected = {frame: frame * 16 / fps for frame in range(frame_count)}
        assert get_left_edges(Scene.load(output)) == expected


def test_cli_reports_skipped_rows(run_cli, write_file, tmp_path):
    source = write_file(MOT + make_mot_rows([1, 2], id=-1))
    _, stdout, _ = run_cli("import", source, "--source-fps", 4, "-o", tmp_path / "scene.json")
    assert "the flag 0 (ignore): 1\n" in stdout
    assert "no track id: 2\n" in stdout


def test_cli_output_matches_python_api(run_cli, tmp_path):
    output, source = tmp_path / "scene.json", EXAMPLES / "gt.txt"
    flags = "--source-fps=20", "--start=6", "--frames=8", "--fps=5", "--ids=2,1", "--canvas=256X256"
    exit_code, stdout, _ = run_cli("import", source, *flags, "--phrase", "1=a ball", "-o", output)
    assert (exit_code, stdout) == (0, f"{output}: ids 2, 1, for 8 frames at 5 fps\n")
    options = {"start": 6, "num_frames": 8, "fps": 5, "ids": [2, 1], "canvas": (256, 256)}
    assert Scene.load(output) == Scene.from_mot(
        source, source_fps=20, phrases={1: "a ball"}, **options
    )
    run_cli("import", EXAMPLES / "annotations.xml", "--source-fps", 20, "-o", output)
    assert Scene.load(output) == Scene.from_cvat(EXAMPLES / "annotations.xml", source_fps=20)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "gt.txt"], "it is the track file"),
        (["-o", "a.gif"], "ends in .json"),
        (["-o", "a.json", "--ids", "3-7"], "--ids: got '3-7'; write it as 3,7"),
        (["-o", "a.json", "--phrase", "a dog"], 'write it as "3=a dog"'),
        (["-o", "a.json", "--phrase", "1=a", "--phrase", "1=b"], "id 1 has two phrases"),
        (["-o", "a.json", "--model", "shape"], "got 'shape'"),
        (["-o", "a.json", "--frames", "0"], "num_frames: "),
        (["-o", "a.json", "--task", "1"], "is for a CVAT project"),
    ],
)
def test_cli_rejects_invalid_flags_without_writing(
    run_cli, write_file, monkeypatch, flags, message
):
    path = write_file(MOT)
    monkeypatch.chdir(path.parent)
    exit_code, _, stderr = run_cli("import", path, "--source-fps", 4, *flags)
    assert (exit_code, path.read_text(), Path("a.json").exists()) == (2, MOT, False)
    assert message in stderr
