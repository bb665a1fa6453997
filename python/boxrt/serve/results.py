"""Finished videos on disk."""

import asyncio
import shutil
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile, mkdtemp

from boxrt.errors import GenerationError

_PROBE_BYTES = 2**20  # about one video, because a full disk still accepts an empty file


@dataclass(frozen=True)
class Content:
    """The bytes of a video from `offset` on."""

    data: bytes
    offset: int
    total_size: int

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


class ResultStore:
    """Files are opened on the event loop, so that no thread can create one after its removal."""

    def __init__(self) -> None:
        self._directory: Path | None = None
        self._is_closed = False

    async def write(self, job_id: str, data: bytes) -> None:
        with (self._ensure_directory() / job_id).open("wb") as file:
            await asyncio.to_thread(file.write, data)

    async def read(self, job_id: str, byte_range: slice) -> Content:
        with (path := self._ensure_directory() / job_id).open("rb") as file:
            start, stop, _ = byte_range.indices(total_size := path.stat().st_size)
            file.seek(start)
            data = await asyncio.to_thread(file.read, max(0, stop - start))
        return Content(data, start, total_size)

    def remove(self, job_id: str) -> None:
        if self._directory:
            (self._directory / job_id).unlink(missing_ok=True)

    async def check_health(self) -> None:
        try:
            with TemporaryFile(dir=self._ensure_directory()) as file:
                await asyncio.to_thread(file.write, bytes(_PROBE_BYTES))
        except OSError as error:
            raise GenerationError(f"results cannot be stored: {error.strerror}") from None

    def close(self) -> None:
        self._is_closed = True
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)

    def _ensure_directory(self) -> Path:
        """Systems delete old temporary directories. Another user could then claim the old name."""
        if self._is_closed:
            raise GenerationError("the server is shutting down")
        if self._directory is None or not self._directory.is_dir():
            self._directory = Path(mkdtemp(prefix="boxrt-results-"))
        return self._directory
