"""Recognizes formats that are mistaken for track files, so that the error can name them."""

import re

from boxrt.errors import InputError
from boxrt.scene.values import decode_prefix

_CONVERT = "convert it to MOTChallenge rows (frame, id, left, top, width, height)"
_SAVE_AS_CSV = "save the sheet as CSV"
_SEPARATOR = r'[ \t,;"]++'
_JSON_WITH = r'[\[{]\s*+(?=[\[{"]).*'

# A pattern for the start of the file, the format's name and the fix. The first match applies.
_BINARY_FORMATS = (
    (rb"PK\x03\x04.{26}(xl/|\[Content_Types]|_rels/|docProps/)", "an Excel workbook", _SAVE_AS_CSV),
    (rb"\xd0\xcf\x11\xe0", "an Excel 97 workbook", _SAVE_AS_CSV),
    (rb"PK\x03\x04.{26}mimetype", "an OpenDocument spreadsheet", _SAVE_AS_CSV),
    (rb"PK\x03\x04", "a ZIP archive", "unzip it and give its annotations.xml or gt.txt"),
    (rb"\x1f\x8b", "a gzip archive", "decompress it"),
    (rb"\x93NUMPY", "a NumPy array", _CONVERT),
    (rb"PAR1", "a Parquet table", "save it as CSV"),
)
_TEXT_FORMATS = (
    (r"\[Sequence]", "MOTChallenge's seqinfo.ini", "give the sequence's gt/gt.txt"),
    (_JSON_WITH + '"xyxy"', "a boxrt scene", "pass it to --scene or Scene.load"),
    (_JSON_WITH + '"tracker_id"', "supervision's JSONSink output", "write it with CSVSink"),
    (_JSON_WITH + '"videorectangle"', "a Label Studio export", _CONVERT),
    (_JSON_WITH + '"(images|categories|category_id)"', "COCO JSON", _CONVERT),
    (_JSON_WITH, "JSON", _CONVERT),
    (
        r"(<\?.*?\?>\s*)?<annotation[\s>]",
        "Pascal VOC XML, which describes one image",
        'export tracks as "CVAT for video 1.1" or MOT',
    ),
    (r"(<\?.*?\?>\s*)?<sequence[\s>]", "UA-DETRAC XML", _CONVERT),
    (
        rf'"?\d+{_SEPARATOR}0\.0*[1-9]\d*({_SEPARATOR}[01](\.\d+)?\b){{3}}',
        "YOLO labels, which hold no frame numbers",
        "save the tracker's output as MOT rows, or pass its results to Scene.from_detections",
    ),
    (
        r"[a-zA-Z_]+( -?[\d.]+){14}",
        "KITTI object labels, which hold no frame numbers or ids",
        "give a file of KITTI's tracking benchmark",
    ),
    (r"(\d+ ){5}\d*+[:-o]\S{4,}+\s*?$", "MOTS text, which holds masks", _CONVERT),
    (r'(-?\d+ ){6}([01] ){3}"', "VATIC or Stanford Drone text", _CONVERT),
    (
        r"(-?[\d.]++[ \t,]++){3}[\d.]++\s*?$",
        "single-object ground truth (OTB, LaSOT or GOT-10k), which holds no frame numbers or ids",
        _CONVERT,
    ),
)


def reject_unsupported_format(data: bytes) -> None:
    for pattern, name, suggested_fix in (*_BINARY_FORMATS, *_TEXT_FORMATS):
        if _matches(pattern, data):
            raise InputError(f"this looks like {name}, and cannot be imported; {suggested_fix}")


def _matches(pattern: str | bytes, data: bytes) -> bool:
    if isinstance(pattern, bytes):
        return bool(re.match(pattern, data, re.DOTALL))
    return bool(re.match(pattern, decode_prefix(data).lstrip(), re.DOTALL | re.MULTILINE))
