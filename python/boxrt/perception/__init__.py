"""Object detection, segmentation and tracking, and the scoring of videos."""

# This module imports nothing, so that --help can show these defaults quickly.
DEFAULT_CAPTIONER = "llava-hf/llava-1.5-7b-hf"
DEFAULT_DETECTOR = "IDEA-Research/grounding-dino-base"
DEFAULT_TRACKER = "facebook/sam2.1-hiera-small"
ASSIGNMENT_TRACKER = "assignment"  # matches a detector's boxes, with no model of its own
COLOR_TRACKER = "color"  # needs neither a model nor a detector
