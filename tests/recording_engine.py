"""A plugin whose engine records each draw, and whose objective checks the record and weights its loss by it."""

import asyncio

import torch
import transformers

from miles_core import Generation, Provider, Record, TokenLoss, derive_seed, hookimpl


class RecordingEngine:
    """A record's row is the token, its position, the weights' version, and the probability of the likeliest token."""

    def __init__(self, settings, context):
        self._path, self._version, self._paused = context.config.model.path, 0, False
        self._pauses = 0
        assert context.records == {"draw"}

    async def start(self):
        self._model = transformers.AutoModelForCausalLM.from_pretrained(self._path).requires_grad_(False)

    async def generate(self, request):
        token_ids, logprobs, rows, finish = list(request.token_ids), [], [], "interrupted"
        assert request.records["draw"] <= len(token_ids)
        # It also stops after three tokens by itself, so that runs with no pause repeat exactly.
        while finish == "interrupted" and len(rows) < 3 and not self._paused:
            logits = self._model(torch.tensor([token_ids])).logits[0, -1] / request.sampling.temperature
            generator = torch.Generator().manual_seed(derive_seed(request.seed, len(token_ids)))
            token = int(torch.multinomial(logits.softmax(0), 1, generator=generator))
            rows.append([token, len(token_ids), self._version, float(logits.softmax(0).max())])
            token_ids.append(token)
            logprobs.append(float(logits.log_softmax(0)[token]))
            if token in request.sampling.stop_token_ids:
                finish = "stop"
            elif len(rows) == request.sampling.max_tokens:
                finish = "length"
            pauses = self._pauses
            await asyncio.sleep(0)
            if pauses != self._pauses:
                break
        start = len(request.token_ids)
        return Generation(token_ids[start:], logprobs, finish, records={"draw": Record(start, rows)})

    async def pause(self):
        self._paused, self._pauses = True, self._pauses + 1

    async def resume(self, version):
        self._paused, self._version = False, version

    async def load_weights(self, tensors):
        self._model.load_state_dict(tensors, strict=False)
        return list(tensors)


def weighted_by_confidence(sequence):
    tokens, positions, versions, confidence = sequence.recorded("draw").T
    expected = torch.tensor(sequence.response_ids), torch.arange(len(sequence.prompt_ids), sequence.length)
    is_right = (tokens == expected[0]) & (positions == expected[1]) & (versions == sequence.versions)
    assert not confidence[~sequence.mask].any()
    loss = -sequence.importance * sequence.advantages * confidence * sequence.logprobs
    return TokenLoss(loss, {"wrong_rows": ~is_right, "confidence": confidence})


weighted_by_confidence.inputs = ("importance",)


@hookimpl
def miles_backend():
    return Provider("recording", RecordingEngine, slot="engine", default=True, records=("draw",))


@hookimpl
def miles_loss():
    return Provider("confident", lambda *_: weighted_by_confidence, slot="objective", default=True, records=("draw",))
