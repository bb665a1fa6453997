"""Parses a JSON or form body into fields.

Starlette's form parser is not used: it accepts a truncated form and decodes some text as Latin-1.
"""

import json
import math
import re
from collections.abc import Iterable
from urllib.parse import parse_qsl

from python_multipart import FormParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import Field, File, parse_options_header
from starlette.exceptions import HTTPException

from boxrt.errors import InputError
from boxrt.serve.flattened_scene import SEND_JSON_TEXT, unflatten_scene

type FormItems = list[tuple[str, str | bytes]]  # an uploaded file's value is bytes

_MAX_FORM_FIELDS = 1000
_TOO_MANY_FIELDS = f"a form may have at most {_MAX_FORM_FIELDS} fields; {SEND_JSON_TEXT}"
_MAX_OPTIONS_BYTES = 2**18  # the fields other than the scene and the image, with their escapes
_UNESCAPED_BYTES = bytes(range(128)).replace(b"%", b"")  # these cost nothing to decode
_JSON_DATA_URL = re.compile(rb'"data:[^"]*+"', re.IGNORECASE)


def parse_fields(body: bytes, content_type: str, max_scene_mib: int) -> dict[str, object]:
    """Parsed text is many times larger than its source, so sizes are checked before parsing."""
    media_type, parameters = parse_options_header(content_type)
    try:
        match media_type.strip():
            case b"application/json":
                image = _JSON_DATA_URL.search(body)
                text_size = len(body) - (image.end() - image.start() if image else 0)
                _check_scene_size(text_size - _MAX_OPTIONS_BYTES, max_scene_mib)
                fields = _parse_json(body.decode("utf-8-sig"))
            case b"application/x-www-form-urlencoded":
                escape_count = len(body.translate(None, _UNESCAPED_BYTES))
                _check_scene_size(escape_count - _MAX_OPTIONS_BYTES, max_scene_mib)
                fields = _collect_form(_parse_urlencoded(body.decode()))
            case b"multipart/form-data":
                fields = _collect_form(_parse_multipart(body, parameters.get(b"boundary")))
            case _:
                raise InputError(
                    f"Content-Type: got {content_type[:40]!r}; send a form, or application/json"
                )
    except UnicodeDecodeError as error:
        context = error.object[max(0, error.start - 20) : error.end]
        raise InputError(f"the text {context!r} is not UTF-8; encode it as UTF-8") from None
    if isinstance(scene := fields.get("scene"), str | bytes):
        _check_scene_size(len(scene), max_scene_mib)
    return fields


def _check_scene_size(byte_count: int, max_scene_mib: int) -> None:
    if byte_count > max_scene_mib * 2**20:
        message = f"a request's scene and other text may be at most {max_scene_mib} MiB; send less"
        raise HTTPException(413, message)


def _parse_json(text: str) -> dict[str, object]:
    try:
        fields = json.loads(text, object_pairs_hook=_collect_unique)
        if isinstance(fields, dict) and not isinstance(fields.get("scene"), str | None):
            fields["scene"] = json.dumps(fields["scene"], separators=(",", ":"))
    except (ValueError, RecursionError) as error:
        raise InputError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InputError('the body must be a JSON object, such as {"prompt": "a red ball"}')
    return fields


def _parse_urlencoded(text: str) -> FormItems:
    if text.count("&") >= _MAX_FORM_FIELDS:
        raise InputError(_TOO_MANY_FIELDS)
    return [*parse_qsl(text, keep_blank_values=True, errors="strict")]


def _parse_multipart(body: bytes, boundary: bytes | None) -> FormItems:
    parts: list[Field | File] = []
    is_complete = False

    def add_part(part: Field | File) -> None:
        if len(parts) == _MAX_FORM_FIELDS:
            raise InputError(_TOO_MANY_FIELDS)
        parts.append(part)

    def mark_complete() -> None:
        nonlocal is_complete
        is_complete = True

    config = {"MAX_MEMORY_FILE_SIZE": math.inf}
    try:
        FormParser(
            "multipart/form-data", add_part, add_part, mark_complete, boundary, config=config
        ).write(body)
    except FormParserError as error:
        raise InputError(f"the form is malformed: {error}") from None
    if not is_complete:
        raise InputError("the form is truncated: it has no closing boundary")
    return [((part.field_name or b"").decode(), _read_part(part)) for part in parts]


def _read_part(part: Field | File) -> str | bytes:
    if isinstance(part, Field):
        return (part.value or b"").decode()
    part.file_object.seek(0)
    # A browser sends a file input that was left empty as a file with no name and no content.
    return part.file_object.read() if part.file_name or part.size else ""


def _collect_form(items: FormItems) -> dict[str, object]:
    """The `openai` client flattens a dict into fields with bracketed names."""
    scene_items = [(name, value) for name, value in items if name.startswith("scene[")]
    items = [
        ("input_reference" if name == "input_reference[image_url]" else name, value)
        for name, value in items
        # A form also sends the inputs that were left empty, and only a prompt can be "".
        if not name.startswith("scene[") and (value != "" or name in ("prompt", "negative_prompt"))
    ]
    if scene_items:
        items.append(("scene", unflatten_scene(scene_items)))
    return _collect_unique(items)


def _collect_unique(items: Iterable[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in items:
        if name in fields:
            raise InputError(f"{name[:40]!r} is given twice; remove one")
        fields[name] = value
    return fields
