"""The contract of numerics."""

from __future__ import annotations

from miles_core.testing.contracts.base import Contract, check
from miles_core.testing.tiny import load_plain, plain_logprobs, shared_model


class NumericsContract(Contract):
    slot = "numerics"
    tolerance: float = 1e-4
    """This is the largest difference allowed from plain torch."""

    @check
    async def test_changes_a_model_only_by_rounding(self) -> None:
        """Its log-probs and its gradients are compared."""
        import torch

        plain, adapted = load_plain(shared_model()), load_plain(shared_model())
        prompt, response = [1, 9, 8], list(range(20, 60))
        async with self._opened() as (numerics, _):
            numerics.adapt(adapted, torch.device("cpu"), torch.float32)
            logits = adapted(torch.tensor([prompt + response])).logits[0, len(prompt) - 1 : -1]
            found = numerics.log_softmax(logits)[range(len(response)), response]
        expected = plain_logprobs(plain, prompt, response)
        assert torch.allclose(found, expected, 0, self.tolerance), "It changes the log-probs."
        (found.mean() + expected.mean()).backward()
        for name, parameter in plain.named_parameters():
            own = adapted.get_parameter(name).grad
            assert own is not None and torch.allclose(own, parameter.grad, 0, self.tolerance), (
                f"It changes the gradient of {name}."
            )

    @check
    async def test_attends_as_torch_does_and_alike_in_any_batch(self) -> None:
        """A query alone gets the bits that it gets among others."""
        import torch

        generator = torch.Generator().manual_seed(0)
        query, key, value = (torch.randn(3, heads, 150, 16, generator=generator) for heads in (4, 2, 2))
        positions = torch.arange(150).expand(3, -1)
        plain = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=0.3, enable_gqa=True
        )
        async with self._opened() as (numerics, _):
            together = numerics.attention(query, key, value, positions, 0.3)
            assert torch.allclose(together, plain, 0, self.tolerance), "Its attention is not torch's."
            for end in (1, 64, 65, 150):
                seen = key[1:2, :, :end], value[1:2, :, :end], positions[:1, end - 1 : end]
                alone = numerics.attention(query[1:2, :, end - 1 : end], *seen, 0.3)
                assert alone.equal(together[1:2, :, end - 1 : end]), f"Query {end} gets other bits when it is alone."
