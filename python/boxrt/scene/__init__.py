"""Box tracks, the scene file format, and the soft-box scheduler."""

from boxrt.scene.scene import Boxes, Scene, as_scene
from boxrt.scene.scheduler import BoxSchedule, schedule
from boxrt.scene.track import Soft, Track

__all__ = ["BoxSchedule", "Boxes", "Scene", "Soft", "Track", "as_scene", "schedule"]
