"""Matrix products on a CPU, against torch's own."""

import pytest
import torch
from families import load_family, make_family
from miles_bundled_torch import products


def gradients_of(model, tokens):
    model.zero_grad()
    (loss := model(tokens, labels=tokens).loss).backward()
    return [loss.detach(), *(own.grad for own in model.parameters())]


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_onednn_gives_the_same_loss_and_gradients(family_of, name, monkeypatch):
    monkeypatch.setattr(products, "is_faster_here", lambda: True)
    monkeypatch.setattr(products, "_LEAST_WORK", 1)
    monkeypatch.setattr(products, "_EXPERT_ROWS", 16)
    model, tokens = load_family(family_of(name)), torch.arange(3, 83).view(2, 40)
    expected = gradients_of(model, tokens)
    products.adapt_for_the_cpu(model, torch.float32)
    with torch.profiler.profile() as profile:
        found = gradients_of(model, tokens)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    called = {event.key for event in profile.key_averages()}
    assert called & {"mkldnn::_linear_pointwise", "aten::_grouped_mm"} == {"mkldnn::_linear_pointwise"}


def test_the_gradient_of_many_experts_repeats_on_two_threads(tmp_path):
    model = load_family(make_family(tmp_path, "qwen3_moe", num_experts=8, num_experts_per_tok=6, num_hidden_layers=1))
    products.adapt_for_the_cpu(model, torch.float32)
    tokens, threads = torch.arange(3, 303).repeat(3, 1), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        first, *others = (gradients_of(model, tokens) for _ in range(6))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(others, [first] * 5, rtol=0, atol=0)
