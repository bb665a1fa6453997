"""Loading transformers models from a Hub id or a local directory."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from textwrap import shorten
from threading import RLock, get_ident
from typing import Any

import torch
from transformers import AutoProcessor
from transformers.utils.logging import set_tqdm_hook

from boxrt.errors import BoxrtError, ModelError
from boxrt.hub import download
from boxrt.hub.registry import RegistryEntry

_MAX_ERROR_LENGTH = 300
# `from_pretrained` patches PyTorch and then restores it, so overlapping calls leave it patched.
_load_lock = RLock()


@contextmanager
def guard_model_load(role: str, name: str) -> Iterator[None]:
    """Silence transformers while a model loads, and raise any failure as `ModelError`."""
    try:
        with _load_lock, _silence_current_thread():
            yield
    except BoxrtError:
        raise
    except Exception as error:  # huggingface_hub, transformers and torch raise unrelated types
        cause = _describe_error(error)
        raise ModelError(f"cannot load the {role} {name!r} ({cause}); choose another") from error


@contextmanager
def _silence_current_thread() -> Iterator[None]:
    """Warnings about unused weights are harmless, and `load_strict` checks for missing weights."""
    thread_id = get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return get_ident() != thread_id or record.levelno >= logging.ERROR

    def create_bar(factory: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if get_ident() == thread_id:
            return factory(*args, **kwargs | {"disable": None})  # only on a terminal
        return previous_hook(factory, args, kwargs) if previous_hook else factory(*args, **kwargs)

    with ExitStack() as stack:
        previous_hook = set_tqdm_hook(create_bar)
        stack.callback(set_tqdm_hook, previous_hook)
        for handler in logging.getLogger("transformers").handlers:
            handler.addFilter(is_shown)
            stack.callback(handler.removeFilter, is_shown)
        yield


def load_cached_first[T](name: str, load: Callable[[str], T]) -> T:
    """Call `load` with a local directory if possible, or else with the Hub id, which downloads.

    `load` should read the weights last, so that cached weights imply a complete download.
    """
    if Path(name).is_dir():
        return load(name)
    entry, cache_status = RegistryEntry(repository=name), "it is not cached"
    if snapshot := download.find_cached_snapshot(entry):
        try:
            return load(str(snapshot))
        except Exception as error:  # a missing file raises any of several types
            cache_status = (
                f"its cached copy raised {_describe_error(error, _MAX_ERROR_LENGTH // 2)}"
            )
    try:
        download.probe_hub(entry)
    except Exception as error:
        raise OSError(f"{cache_status}, and the Hub request raised {error!r}") from error
    return load(name)


def load_processor(name: str) -> Any:
    processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
    # Without its vocabulary file, transformers builds a tokenizer of special tokens only.
    tokenizer = getattr(processor, "tokenizer", None)
    if tokenizer is not None and len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise ValueError("its tokenizer has no vocabulary")
    return processor


def load_strict(model_class: Any, name: str, device: torch.device, **options: Any) -> Any:
    """Load a model, and raise on missing weights, which transformers would initialise randomly."""
    model, loading_info = model_class.from_pretrained(
        name, output_loading_info=True, trust_remote_code=False, **options
    )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise ValueError(
            f"the checkpoint is missing {len(missing_keys)} weights of {type(model).__name__}, "
            f"including {missing_keys[0]}"
        )
    return model.to(device)


def _describe_error(error: Exception, max_length: int = _MAX_ERROR_LENGTH) -> str:
    return shorten(f"{type(error).__name__}: {error}", max_length)
