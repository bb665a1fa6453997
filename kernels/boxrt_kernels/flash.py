"""Attention with an online softmax over two sources of keys, each read in place.

A query sees its own sequence's keys, `extra` keys (boxes or text), or both. Nothing is
concatenated or sliced, and the extra tokens have no queries of their own.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from boxrt_kernels.gpu_info import GpuInfo
from boxrt_kernels.language import TensorDescriptor, ceil_div, jit, next_power_of_two, tl
from boxrt_kernels.launch import is_tma_aligned, launch
from boxrt_kernels.regions import MAX_OBJECTS, Regions, compute_object_factors, compute_token_bias

MIN_DOT_SIZE = 16


@dataclass(frozen=True)
class FlashTile:
    queries: int
    keys: int
    warps: int
    stages: int
    tma: bool = False


def pad_to_dot_size(size: int) -> int:
    """The smallest block that holds `size` and that tensor cores support."""
    return max(MIN_DOT_SIZE, next_power_of_two(size))


def compute_score_scale(head_size: int) -> float:
    """1 / sqrt(head size), for a softmax in base 2."""
    return math.log2(math.e) / math.sqrt(head_size)


def get_flash_tiles(gpu: GpuInfo, x: Tensor, length: int, head_size: int) -> list[FlashTile]:
    """The tiles worth timing for sequences of `length`, with the default first."""
    if x.itemsize > 2:
        return [FlashTile(min(32, pad_to_dot_size(length)), 32, warps=4, stages=2)]
    if length <= 64:
        block = pad_to_dot_size(length)
        return [FlashTile(block, block, warps=block // 16, stages=1)]
    if head_size > 64:
        tiles = [FlashTile(64, 32, warps=4, stages=3), FlashTile(128, 32, warps=8, stages=3)]
    else:
        tiles = [
            FlashTile(64, 64, warps=4, stages=3),
            FlashTile(128, 64, warps=8, stages=3),
            FlashTile(128, 64, warps=4, stages=3),
            FlashTile(64, 128, warps=4, stages=2),
        ]
    return [replace(tile, tma=gpu.is_hopper) for tile in tiles]


def launch_flash(
    tile: FlashTile,
    tokens: Tensor,
    *,
    head_size: int,
    length: int,
    spacing: int = 1,
    own_keys: bool = True,
    extra: Tensor | None = None,
    regions: Regions | None = None,
    boost: Tensor | None = None,
) -> Tensor:
    """`tokens` holds queries and then, with `own_keys`, keys and values.

    A sequence is `length` tokens, `spacing` rows apart. `extra` is [..., slots, keys and values],
    with one set of slots for each sequence. `regions` bias the slots, and need sequences that are
    whole videos.
    """
    tokens = tokens.contiguous()
    rows = tokens.flatten(0, -2)
    channels = rows.shape[1] // 3 if own_keys else rows.shape[1]
    out = tokens.new_empty((*tokens.shape[:-1], channels))
    slots = 0 if extra is None else extra.shape[-2]
    has_full_blocks = own_keys and length >= tile.keys
    tma = tile.tma and has_full_blocks and spacing == 1 and head_size == pad_to_dot_size(head_size)

    def tail(keys: int) -> int:
        return pad_to_dot_size(keys % tile.keys) if keys % tile.keys else 0

    launch(
        _flash_kernel,
        len(rows) // length * (channels // head_size) * ceil_div(length, tile.queries),
        tokens=rows,
        tokens_by_tma=TensorDescriptor.from_tensor(rows, [tile.keys, head_size])
        if tma and is_tma_aligned(rows)
        else None,
        extra=None if extra is None else extra.contiguous(),
        region_boxes=regions and regions.boxes.contiguous(),
        region_words=regions and regions.words.contiguous(),
        token_count=regions and regions.words.shape[-1],
        boost=boost,
        height=regions and tokens.shape[2],
        width=regions and tokens.shape[3],
        out=out,
        channels=channels,
        length=length,
        spacing=spacing,
        SCALE=compute_score_scale(head_size),
        HEAD_SIZE=head_size,
        BLOCK_D=pad_to_dot_size(head_size),
        BLOCK_Q=tile.queries,
        BLOCK_KV=tile.keys,
        OWN_BLOCKS=has_full_blocks,
        OWN_TAIL=tail(length) if own_keys else 0,
        SLOTS=slots,
        SLOTS_TAIL=tail(slots),
        MAX_OBJECTS=MAX_OBJECTS,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


@jit
def _load_head(
    pointers: tl.tensor,
    step: tl.tensor,
    count: tl.tensor,
    TOKENS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """One head of TOKENS tokens, `step` apart; zeros past `count` of them, if that is given."""
    index, dims = tl.arange(0, TOKENS)[:, None], tl.arange(0, BLOCK_D)[None, :]
    pointers += index.to(tl.int64) * step + dims
    if count is not None:
        block = tl.load(pointers, (index < count) & (dims < HEAD_SIZE), 0.0)
    elif HEAD_SIZE < BLOCK_D:
        block = tl.load(pointers, dims < HEAD_SIZE, 0.0)
    else:
        block = tl.load(pointers)
    return block


@jit
def _attend(
    state: tl.tuple,
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    count: tl.tensor,
    bias: tl.tensor,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """Update the online softmax's `state` with a block of keys."""
    acc, max_score, weight_sum = state
    scores = tl.dot(query, key.T, input_precision="ieee")
    if bias is not None:
        scores += bias * (1 / SCALE)
    if count is not None:
        scores = tl.where(tl.arange(0, key.shape[0])[None, :] < count, scores, float("-inf"))
    new_max_score = tl.maximum(max_score, tl.max(scores, 1) * SCALE)
    weights = tl.exp2(scores * SCALE - new_max_score[:, None])
    rescale = tl.exp2(max_score - new_max_score)
    acc = tl.dot(weights.to(value.dtype), value, acc * rescale[:, None], input_precision="ieee")
    return acc, new_max_score, weight_sum * rescale + tl.sum(weights, 1)


@jit
def _attend_at(
    state: tl.tuple,
    query: tl.tensor,
    keys: tl.tensor,
    step: tl.tensor,
    channels: tl.tensor,
    count: tl.tensor,
    bias: tl.tensor,
    BLOCK_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
) -> tl.tensor:
    """Add the block of keys at a pointer; their values are at an offset of `channels`."""
    key = _load_head(keys, step, count, BLOCK_KV, HEAD_SIZE, query.shape[1])
    value = _load_head(keys + channels, step, count, BLOCK_KV, HEAD_SIZE, query.shape[1])
    return _attend(state, query, key, value, count, bias, SCALE)


@jit(do_not_specialize=["token_count", "height", "width"])
def _flash_kernel(
    tokens: tl.tensor,
    tokens_by_tma: tl.tensor,
    extra: tl.tensor,
    region_boxes: tl.tensor,
    region_words: tl.tensor,
    token_count: tl.tensor,
    boost: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    channels: tl.tensor,
    length: tl.tensor,
    spacing: tl.tensor,
    SCALE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_KV: tl.constexpr,
    OWN_BLOCKS: tl.constexpr,
    OWN_TAIL: tl.constexpr,
    SLOTS: tl.constexpr,
    SLOTS_TAIL: tl.constexpr,
    MAX_OBJECTS: tl.constexpr,
) -> None:
    query_tiles, heads = tl.cdiv(length, BLOCK_Q), channels // HEAD_SIZE
    first_query = tl.program_id(0) % query_tiles * BLOCK_Q
    head = tl.program_id(0) // query_tiles % heads * HEAD_SIZE
    sequence = tl.program_id(0) // (query_tiles * heads)
    first_row = sequence // spacing * length * spacing + sequence % spacing

    row_size = channels * (3 if OWN_BLOCKS or OWN_TAIL > 0 else 1)
    step = tl.cast(spacing, tl.int64) * row_size
    start = tokens + first_row.to(tl.int64) * row_size + head
    queries_remaining = length - first_query
    query = _load_head(
        start + first_query * step, step, queries_remaining, BLOCK_Q, HEAD_SIZE, BLOCK_D
    )

    state = (
        tl.zeros((BLOCK_Q, BLOCK_D), tl.float32),
        tl.full((BLOCK_Q,), float("-inf"), tl.float32),
        tl.zeros((BLOCK_Q,), tl.float32),
    )
    # fmt: off
    if SLOTS > 0:
        slot_size = 2 * channels
        slots = extra + sequence.to(tl.int64) * SLOTS * slot_size + head
        EXACT: tl.constexpr = out.dtype.element_ty == tl.float32
        if boost is not None:
            pixels = first_row + tl.minimum(first_query + tl.arange(0, BLOCK_Q), length - 1)
            factors = compute_object_factors(
                region_boxes, boost, pixels, height, width, MAX_OBJECTS)
            words = region_words + sequence * MAX_OBJECTS * token_count
        for block in range(SLOTS // BLOCK_KV):
            bias = None if boost is None else compute_token_bias(
                factors, words, token_count, block * BLOCK_KV, BLOCK_KV, EXACT)
            state = _attend_at(state, query, slots, slot_size, channels, None, bias,
                               BLOCK_KV, HEAD_SIZE, SCALE)
            slots += BLOCK_KV * slot_size
        if SLOTS_TAIL > 0:
            tail_bias = None if boost is None else compute_token_bias(
                factors, words, token_count, SLOTS // BLOCK_KV * BLOCK_KV, SLOTS_TAIL, EXACT)
            state = _attend_at(state, query, slots, slot_size, channels, SLOTS % BLOCK_KV,
                               tail_bias, SLOTS_TAIL, HEAD_SIZE, SCALE)
    keys = start + channels
    full_length = length // BLOCK_KV * BLOCK_KV
    if OWN_BLOCKS:
        for first in range(0, full_length, BLOCK_KV):
            if tokens_by_tma is None:
                state = _attend_at(state, query, keys + first * step, step, channels, None, None,
                                   BLOCK_KV, HEAD_SIZE, SCALE)
            else:
                key = tokens_by_tma.load([first_row + first, channels + head])
                value = tokens_by_tma.load([first_row + first, 2 * channels + head])
                state = _attend(state, query, key, value, None, None, SCALE)
    if OWN_TAIL > 0:
        state = _attend_at(state, query, keys + full_length * step, step, channels,
                           length - full_length, None, OWN_TAIL, HEAD_SIZE, SCALE)
    # fmt: on

    acc, _, weight_sum = state
    index, dims = tl.arange(0, BLOCK_Q)[:, None], tl.arange(0, BLOCK_D)[None, :]
    rows = (first_row + (first_query + index) * spacing).to(tl.int64)
    attended = (acc / weight_sum[:, None]).to(out.dtype.element_ty)
    tl.store(
        out + rows * channels + head + dims,
        attended,
        (index < queries_remaining) & (dims < HEAD_SIZE),
    )
