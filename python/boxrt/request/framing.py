"""Maps a scene onto a video's frames, identically for generation, previews and the editor."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from boxrt.generation_config import GenerationConfig
from boxrt.media.image import compute_center_crop, fit_image
from boxrt.scene import BoxSchedule, Scene
from boxrt.scene.document import DEFAULT_MARGIN
from boxrt.scene.scheduler import InterpolatedBoxes, interpolate_boxes
from boxrt.scene.values import WHOLE_IMAGE, Box


@dataclass(frozen=True, eq=False)
class FramedScene:
    crop: Box  # the region of the first frame that the video shows, as fractions
    interpolated: InterpolatedBoxes

    @property
    def is_exact(self) -> bool:
        """Whether the scene prescribes every object's box on every frame."""
        boxes = self.interpolated
        return bool(_find_hard_tracks(boxes).all() and not np.isnan(boxes.boxes).any())

    def crop_image(self, image: Image, settings: GenerationConfig) -> NDArray[np.uint8]:
        """A last frame of another aspect ratio than the first is cropped centrally."""
        crop_size = np.subtract(self.crop[2:], self.crop[:2]) * image.size
        fits = np.isclose(crop_size[0] / crop_size[1], settings.width / settings.height, rtol=0.01)
        return fit_image(image, settings.width, settings.height, self.crop if fits else None)[0]

    def schedule(self, *, soft_boxes: bool = False, seed: int = 0) -> BoxSchedule:
        """Boxes between keyframes get a margin only for an adapter that uses `soft_boxes`."""
        return (
            self.interpolated.to_widened_schedule(seed)
            if soft_boxes
            else self.interpolated.to_visible_schedule()
        )


def frame_scene(
    scene: Scene | None, settings: GenerationConfig, image_size: tuple[int, int] | None
) -> FramedScene:
    """`image_size` is the first frame's (width, height), if there is a first frame."""
    scene, size = scene or Scene([]), image_size or (settings.width, settings.height)
    crop = compute_center_crop(size, settings.width, settings.height)
    interpolate = partial(
        interpolate_boxes,
        scene,
        settings.num_frames,
        image_size=size,
        has_first_frame=bool(image_size),
    )
    if crop != WHOLE_IMAGE and scene.tracks:
        whole = interpolate(crop=WHOLE_IMAGE)
        visible = whole.to_visible_schedule()
        # The keys come last, and so take priority over a path to or from outside the image.
        for is_shown in visible.active, visible.active & whole.is_keyframe:
            crop = _shift_crop(crop, visible.boxes[is_shown]) if is_shown.any() else crop
    boxes = interpolate(crop=crop)
    if settings.hard_interpolation:
        hard = _find_hard_tracks(boxes)
        boxes = replace(boxes, is_keyframe=boxes.is_keyframe | hard, hard=boxes.hard | hard)
    return FramedScene(crop, boxes)


def _shift_crop(crop: Box, boxes: NDArray[np.float32]) -> Box:
    """Move `crop` by the least distance that shows as much of the boxes' extent as fits."""
    size = np.subtract(crop[2:], crop[:2])
    limits = np.sort([boxes[:, :2].min(0), boxes[:, 2:].max(0) - size], axis=0)
    left, top = np.clip(crop[:2], *limits).clip(0, 1 - size).tolist()
    return left, top, min(left + size[0].item(), 1), min(top + size[1].item(), 1)


def _find_hard_tracks(boxes: InterpolatedBoxes) -> NDArray[np.bool_]:
    """[tracks]: false where a soft key, or the scene's own margin, asks for some freedom."""
    is_soft_key = boxes.is_keyframe & ~boxes.hard & ~np.isnan(boxes.boxes[..., 0])
    return np.logical_and(~is_soft_key.any(0), boxes.scene.margin == DEFAULT_MARGIN)
