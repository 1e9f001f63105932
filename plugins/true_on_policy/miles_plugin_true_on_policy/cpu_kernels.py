"""Forward passes on a CPU whose bits for a row depend on no other row."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

ROW_TILE, KEY_BLOCK = 16, 64
# With few rows, MKL is faster when the weight is the left factor.
_FEW_ROWS, _MOST_ROWS = 48, 512
_NEGLIGIBLE = -60.0
_agrees: dict[tuple[object, ...], bool] = {}


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """The bits are those of a tile of rows on one thread. Larger calls are faster, and are made where they agree."""
    if rows.dtype != torch.float32:
        # Rounding to 16 bits would hide another order of summation from the trials, though not from a long run.
        return linear(rows.float(), weight.float()).to(rows.dtype)
    count = len(rows)
    padded = functional.pad(rows, (0, 0, 0, -count % ROW_TILE)) if count % ROW_TILE else rows
    output = rows.new_empty(len(padded), len(weight))
    for start in range(0, len(padded), _MOST_ROWS):
        _multiply(padded[start : start + _MOST_ROWS], weight, output[start : start + _MOST_ROWS])
    return output[:count]


def _plainly(rows: Tensor, weight: Tensor, output: Tensor) -> None:
    torch.mm(rows, weight.T, out=output)


def _swapped(rows: Tensor, weight: Tensor, output: Tensor) -> None:
    output.copy_((weight @ rows.T).T)


def _multiply(rows: Tensor, weight: Tensor, output: Tensor) -> None:
    ways = (_swapped, _plainly) if len(rows) <= _FEW_ROWS else (_plainly,)
    if way := next((way for way in ways if _agrees_with_tiles(way, len(rows), weight)), None):
        way(rows, weight, output)
    elif len(rows) > ROW_TILE:
        half = len(rows) // ROW_TILE // 2 * ROW_TILE
        _multiply(rows[:half], weight, output[:half])
        _multiply(rows[half:], weight, output[half:])
    else:
        with one_thread():
            _plainly(rows, weight, output)


def _agrees_with_tiles(way: Callable[[Tensor, Tensor, Tensor], None], count: int, weight: Tensor) -> bool:
    """A BLAS chooses its order of summation by shape and threads, never by values, so one trial settles each."""
    kind = way, count, weight.shape, weight.data_ptr() % 64, torch.get_num_threads()
    if kind not in _agrees:
        generator = torch.Generator().manual_seed(0)
        tile = torch.randn(ROW_TILE, weight.shape[1], generator=generator)
        with one_thread():
            expected = tile @ weight.T
        if not expected.any():
            # Zeros would agree in any order.
            return False
        order = torch.randperm(count, generator=generator) % ROW_TILE
        way(tile[order], weight, output := tile.new_empty(count, len(weight)))
        _agrees[kind] = output.equal(expected[order])
    return _agrees[kind]


def normalise(rows: Tensor, eps: float) -> Tensor:
    wide = rows.float()
    return (wide / (wide.square().mean(1, keepdim=True) + eps).sqrt()).to(rows.dtype)


def silu(rows: Tensor) -> Tensor:
    """torch's own rounds the elements at a tensor's end differently."""
    wide = rows.float()
    return (wide / wide.neg().exp_().add_(1)).to(rows.dtype)


def log_softmax(rows: Tensor) -> Tensor:
    return rows.log_softmax(1)


def attention(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, scale: float) -> Tensor:
    """Attend by an online softmax over blocks of keys from position 0. A block that is all hidden changes no bit."""
    sequences, heads, count, width = query.shape
    key_heads, length = key.shape[1:3]
    group = heads // key_heads
    real = count * group
    # The query heads that share a key head become its rows: [sequence, key head, tile, row, width].
    rows = query.unflatten(1, (key_heads, group)).transpose(2, 3).reshape(sequences, key_heads, real, width)
    # In decoding they fill only a part of one tile, and only the products see the rest.
    height = min(real, ROW_TILE)
    rows = functional.pad(rows.float() * scale, (0, 0, 0, -real % height)).unflatten(2, (-1, height))
    own = functional.pad(positions.repeat_interleave(group, 1), (0, -real % height)).view(sequences, 1, -1, height, 1)
    reach = own.amax((0, 1, 3, 4)).tolist()
    for start in range(0, min(length, max(reach) + 1), KEY_BLOCK):
        tiles = slice(None), slice(None), slice(bisect_left(reach, start), None)
        scores = _products(rows[tiles], key, start, transposed=True)
        hidden = torch.arange(start, start + KEY_BLOCK) > own[tiles]
        highest = scores.masked_fill_(hidden, -torch.inf).amax(4, keepdim=True)
        if start == 0:
            peak = highest
        highest = torch.maximum(peak[tiles], highest)
        # The exponential of what underflows is many times slower.
        weights = (scores - highest).clamp_(min=_NEGLIGIBLE).exp_().masked_fill_(hidden, 0)
        added = _products(weights, value, start, transposed=False)
        if start == 0:
            total, output = weights.sum(4, keepdim=True), added
        else:
            faded = (peak[tiles] - highest).exp_()
            total[tiles].mul_(faded).add_(weights.sum(4, keepdim=True))
            output[tiles].mul_(faded).add_(added)
            peak[tiles] = highest
    by_head: Tensor = (output / total).flatten(2, 3)[:, :, :real].unflatten(2, (count, group))
    return by_head.transpose(2, 3).reshape(query.shape).to(query.dtype)


def _products(tiles: Tensor, states: Tensor, start: int, transposed: bool) -> Tensor:
    """Multiply each tile with its block, in one shape and layout and several at once, or the kernel would vary."""
    count, height, part = tiles.shape[:3].numel(), tiles.shape[3], states[:, :, None, start : start + KEY_BLOCK]
    left, right = (
        tiles.new_zeros(max(2, count), ROW_TILE, tiles.shape[4]),
        tiles.new_empty(max(2, count), KEY_BLOCK, part.shape[4]),
    )
    left[:count, :height] = tiles.flatten(0, 2)
    right[:count].view(*tiles.shape[:3], KEY_BLOCK, -1)[:, :, :, : part.shape[3]] = part
    right[:, part.shape[3] :] = 0
    products = torch.bmm(left, right.transpose(1, 2) if transposed else right)
    return products[:count, :height].view(*tiles.shape[:4], -1)
