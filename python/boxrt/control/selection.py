"""Selects a request's control methods. Neither boxes nor a requested method is ever ignored."""

from boxrt.control import drag, phrase
from boxrt.errors import InputError
from boxrt.generation_config import GenerationConfig
from boxrt.hub.descriptor import ModelDescriptor
from boxrt.options import ControlMethod, split_control
from boxrt.request import Request
from boxrt.request.framing import FramedScene

type Methods = tuple[ControlMethod, ...]


def select_control_methods(
    model: ModelDescriptor, request: Request, settings: GenerationConfig, scene: FramedScene
) -> Methods:
    """Return () if there are no boxes. Raise `InputError` if nothing supports the request."""
    if model.requires_first_frame and request.first_frame is None:
        raise InputError(f"first_frame: {model.name!r} animates an image; pass one")
    if request.first_frame and request.last_frame and settings.num_frames == 1:
        raise InputError("last_frame: num_frames is 1, and first_frame is that frame; omit one")
    if request.scene is None and request.options.get("background") == "static":
        raise InputError("background: 'static' freezes all that is outside the boxes; pass boxes")
    methods = _find_methods(model, request, settings, scene)
    if "phrase" not in methods and settings.phrase_share != model.defaults.phrase_share:
        raise InputError("phrase_share: it has no effect without control by phrase; omit it")
    if "adapter_step_fraction" in request.options:
        _require_adapter_window(model, methods)
    return methods


def _find_methods(
    model: ModelDescriptor, request: Request, settings: GenerationConfig, scene: FramedScene
) -> Methods:
    def get_unsupported_reason(method: ControlMethod, methods: Methods) -> str | None:
        if method not in model.control_methods:
            return f"{model.name!r} supports only {', '.join(model.control_methods)}"
        match method:
            case "adapter":
                return _get_adapter_unsupported_reason(model, request)
            case "phrase":
                return phrase.get_unsupported_reason(model, request)
            case "drag":
                is_combined = len(methods) > 1
                return drag.get_unsupported_reason(
                    request, settings, scene, is_combined=is_combined
                )

    requested = request.options.get("control") or "auto"
    if request.scene is None and requested == "auto":
        return ()
    if request.scene is None and requested != "adapter":  # which can run with empty slots
        raise InputError(f"control: {requested!r} has no boxes to follow; pass boxes, or omit it")
    candidates = list(
        map(split_control, settings.auto_control if requested == "auto" else [requested])
    )
    if not scene.is_exact:  # drag would stretch objects over soft boxes, and pin free ones
        candidates.sort(key=lambda methods: "drag" in methods)
    reasons: dict[ControlMethod, str] = {}
    for methods in candidates:
        unsupported = {x: reason for x in methods if (reason := get_unsupported_reason(x, methods))}
        if not unsupported:
            return methods if request.scene else ()
        reasons |= unsupported
    lines = [f"{method}: {reason}" for method, reason in reasons.items()]
    if requested != "auto":
        raise InputError(f"control: cannot use {lines[0]}")
    summary = "boxes: no control method supports this request. Fix one of the following:"
    raise InputError("\n  ".join([summary, *lines]))


def _get_adapter_unsupported_reason(model: ModelDescriptor, request: Request) -> str | None:
    if model.adapter is None:
        return f"{model.name!r} has no control module; pass one as adapter, or use 'modelscope-lvd'"
    if (count := len(request.tracks)) > model.adapter.slots:
        slot_count = model.adapter.slots
        return f"there are {count} objects, and {model.name!r} has {slot_count} slots; remove some"
    can_use_prompt = len(request.tracks) == 1 and request.prompt.strip()
    unnamed = [index for index, track in enumerate(request.tracks) if track.phrase is None]
    if model.adapter.requires_phrases and unnamed and not can_use_prompt:
        return f"tracks[{unnamed[0]}] has no phrase; give each track one, such as 'a dog'"
    return None


def _require_adapter_window(model: ModelDescriptor, methods: Methods) -> None:
    if model.adapter is None:
        reason = f"{model.name!r} has no adapter"
    elif model.adapter.default_step_fraction is None:
        kind = model.adapter.kind.capitalize()
        reason = f"{model.name!r} has a {kind} module, which is trained to run on every step"
    elif "adapter" not in methods:
        control = "+".join(methods)
        reason = f"this request uses control={control!r}" if methods else "there are no boxes"
    else:
        return
    raise InputError(
        f"adapter_step_fraction: it applies only to control by the LVD adapter, and {reason}; "
        "omit it"
    )
