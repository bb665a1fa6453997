"""Identifies the format of a file that a decoder rejected, for the error message."""

from typing import BinaryIO

_HEADER_BYTES = 4096
# Other signatures are short enough to match corrupt files by accident.
_MIME_PREFIXES = "image/", "video/", "text/", "application/pdf", "application/postscript"


def describe_rejected_file(file: BinaryIO) -> str:
    import puremagic

    file.seek(0)
    if not (header := file.read(_HEADER_BYTES)):
        return "it is empty"
    formats = (
        f" ({match.extension.lstrip('.').upper()}: {match.name})"
        for match in puremagic.magic_string(header)
        if match.mime_type.startswith(_MIME_PREFIXES)
    )
    return f"it is corrupt or in an unsupported format{next(formats, '')}"
