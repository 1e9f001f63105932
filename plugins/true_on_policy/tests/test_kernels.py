"""Each kernel against plain torch, and against itself in other batches. Triton's run in its interpreter."""

import os
import random
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy
import pytest
import torch
from miles_plugin_true_on_policy import cpu_kernels
from torch.nn import functional

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(autouse=True)
def products_in_one_order(monkeypatch):
    """The interpreter multiplies with NumPy's BLAS, which on some processors rounds a row by its place in the tile."""
    if INTERPRETED:
        monkeypatch.setattr(numpy, "matmul", lambda a, b, dtype: numpy.einsum("ik,kj->ij", a, b, dtype=dtype))


@pytest.fixture(
    params=[
        ("cpu", torch.float32),
        # The interpreter cannot multiply bfloat16, so float16 stands in for a 16-bit type.
        ("cpu", torch.float16 if INTERPRETED else torch.bfloat16),
        pytest.param(("cuda", torch.float32), marks=pytest.mark.gpu),
        pytest.param(("cuda", torch.bfloat16), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def make(request):
    generator = torch.Generator().manual_seed(0)

    def make(*shape):
        return torch.randn(shape, generator=generator).to(*request.param)

    on_triton = INTERPRETED or request.param[0] == "cuda"
    make.kernels = import_module("miles_plugin_true_on_policy.triton_kernels") if on_triton else cpu_kernels
    return make


def assert_close(found, expected):
    tolerance = 1e-4 if found.dtype == torch.float32 else 3e-2
    torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", ["linear", "normalise", "silu", "log_softmax"])
def test_a_row_is_right_and_the_same_in_any_batch(make, name):
    # More than a tile of rows for the product. The others take a row at a time, slowly when interpreted.
    rows, weight = make(70 if name == "linear" else 7, 1100) * 3, make(150, 1100) / 30
    rows = rows.float() if name == "log_softmax" else rows
    arguments, plain = {
        "linear": ([weight], lambda: rows.double() @ weight.double().T),
        "normalise": ([1e-5], lambda: functional.rms_norm(rows.double(), [1100], eps=1e-5)),
        "silu": ([], lambda: functional.silu(rows.double())),
        "log_softmax": ([], lambda: rows.double().log_softmax(1)),
    }[name]
    kernel, generator = getattr(make.kernels, name), random.Random(0)
    together = kernel(rows, *arguments)
    assert_close(together, plain())
    for count in (1, 3, len(rows) // 4 + 1):
        chosen = generator.sample(range(len(rows)), count)
        assert kernel(rows[chosen], *arguments).equal(together[chosen])


@pytest.mark.parametrize(("heads", "key_heads", "width"), [(6, 2, 24), (1, 1, 16)])
def test_decoding_and_prefilling_give_the_same_bits(make, heads, key_heads, width):
    query, (key, value) = make(2, heads, 135, width) * 2, make(2, 2, key_heads, 135, width)
    positions, attention = torch.arange(135, device=query.device).expand(2, -1), make.kernels.attention
    whole = attention(query, key, value, positions, 0.2)
    exact = [tensor.double() for tensor in (query, key, value)]
    assert_close(whole, functional.scaled_dot_product_attention(*exact, is_causal=True, scale=0.2, enable_gqa=True))
    for start, stop in ((0, 1), (63, 64), (64, 65), (50, 129), (134, 135)):
        part = attention(
            query[:1, :, start:stop], key[:1, :, :stop], value[:1, :, :stop], positions[:1, start:stop], 0.2
        )
        assert part.equal(whole[:1, :, start:stop])
    # Two sequences of unequal lengths, in one cache.
    own, both = positions.new_tensor([[3], [130]]), [0, 1]
    decoded = attention(query[both, :, own[:, 0]][:, :, None], key, value, own, 0.2)
    assert decoded[:, :, 0].equal(whole[both, :, own[:, 0]])


@pytest.mark.parametrize("shape", [(576, 1536), (192, 576)])
def test_the_product_has_the_same_bits_on_any_number_of_threads(shape):
    weight, rows, threads = torch.randn(shape), torch.randn(600, shape[1]), torch.get_num_threads()
    with cpu_kernels.one_thread():
        expected = cpu_kernels.linear(rows, weight)
    try:
        torch.set_num_threads(2)
        assert all(cpu_kernels.linear(rows[:count], weight).equal(expected[:count]) for count in (1, 64, 128, 600))
    finally:
        torch.set_num_threads(threads)


def with_triton(*arguments, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= variables | {"PYTHONPATH": str(Path(__file__).parents[3] / ".venv-triton")}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-8000:] + result.stderr[-4000:]
    return result.stdout


@pytest.mark.integration
def test_tritons_in_its_interpreter():
    with_triton(
        "-m", "pytest", "-p", "no:cacheprovider", "-m", "not gpu and not integration", __file__, TRITON_INTERPRET="1"
    )


@pytest.mark.integration
def test_tritons_compile_for_a_gpu(tmp_path):
    """The interpreter accepts much that the compiler does not."""
    lines = with_triton(Path(__file__).with_name("compile_kernels.py"), TRITON_CACHE_DIR=str(tmp_path)).splitlines()
    assert len(lines) == 9
    # What the smallest GPUs with bfloat16 give a block.
    assert max(int(line.split()[-1]) for line in lines) <= 99 * 1024
