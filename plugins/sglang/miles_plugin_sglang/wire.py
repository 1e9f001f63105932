"""A request as SGLang takes it, and its reply as the core does."""

import base64
import secrets
from typing import Any, Literal

import numpy

from miles_core import Attachment, Generation, GenerationRequest, KeptSets, MilesError, ModelInfo, Record
from miles_plugin_sglang.endpoint import Faltered, Overloaded, Refused
from miles_plugin_sglang.server import Server
from miles_plugin_sglang.settings import ROUTES

# A publish waits for such requests, so a long reply is asked for in pieces.
_TOKENS_WITH_ADAPTER = 256
# SGLang adds it before the temperature and the softmax, and takes only finite numbers.
_RULED_OUT = -1e9


class ForeignWeights(Exception):
    pass


class Labels:
    """The run's names for its versions. No other run's, and no freshly started server's, are like them."""

    def __init__(self) -> None:
        self._prefix = f"miles-{secrets.token_hex(4)}-"

    def of(self, version: int) -> str:
        return f"{self._prefix}{version}"

    def version(self, label: str) -> int:
        if not label.startswith(self._prefix):
            raise ForeignWeights(f"it answered from the weights {label!r}, which are not this run's")
        return int(label.removeprefix(self._prefix))


def check_request(request: GenerationRequest, model: ModelInfo) -> None:
    """An id outside the vocabulary kills the server."""
    tokens = request.token_ids
    if not tokens:
        raise MilesError("a request has no tokens.")
    if strays := [token for token in (min(tokens), max(tokens)) if not 0 <= token < model.vocab_size]:
        raise MilesError(f"a request has the token id {strays[0]}, outside the vocabulary of {model.vocab_size}.")
    if request.attachments and sum(map(_collapsed(request).count, model.placeholder_ids)) != len(request.attachments):
        raise MilesError("a request has placeholder tokens that are not those of its images.")


def _collapsed(request: GenerationRequest) -> list[int]:
    """SGLang takes one placeholder for an image, and repeats it. Given them all, it would encode the text anew."""
    tokens = list(request.token_ids)
    for image in reversed(images_of(request)):
        del tokens[image.start + 1 : image.stop]
    return tokens


def images_of(request: GenerationRequest) -> list[Attachment]:
    return sorted(request.attachments, key=lambda own: own.start)


def body_of(
    request: GenerationRequest, server: Server, cache: str | None, model: ModelInfo, images: list[str]
) -> dict[str, Any]:
    sampling = request.sampling
    parameters = {
        "max_new_tokens": min(sampling.max_tokens, _TOKENS_WITH_ADAPTER) if server.adapter else sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k,
        "stop": list(sampling.stop),
        "stop_token_ids": list(sampling.stop_token_ids),
        # This also makes it ignore stop_token_ids.
        "ignore_eos": not sampling.stop_token_ids,
    }
    if server.takes_seeds:
        parameters["sampling_seed"] = request.seed
    if model.placeholder_ids:
        parameters["logit_bias"] = dict.fromkeys(map(str, model.placeholder_ids), _RULED_OUT)
    body = {"input_ids": _collapsed(request), "sampling_params": parameters, "return_logprob": True, "extra_key": cache}
    if images:
        # Its prefix cache tells images apart by 30 bits, which would now and then be equal among a step's prompts.
        cache = f"{cache or ''}/{images_of(request)[0].digest}"
        body |= {"image_data": images, "return_prompt_token_ids": True, "extra_key": cache}
    if ROUTES in request.records:
        body |= {"return_routed_experts": True, "routed_experts_start_len": request.records[ROUTES]}
    if KeptSets.RECORD in request.records and 1 < sampling.top_k <= server.mask_limit:
        body |= {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}
    return body | ({"lora_path": server.adapter} if server.adapter else {})


def routes_in(reply: Any, request: GenerationRequest, count: int, row_shape: tuple[int, int]) -> Record:
    """Return the rows before the last of `count` new tokens. A request that was aborted while it waited has none."""
    start, encoded = request.records[ROUTES], reply["meta_info"].get("routed_experts") or ""
    rows = numpy.frombuffer(base64.b64decode(encoded), numpy.int32).reshape(-1, *row_shape)
    rows = rows[: max(0, len(request.token_ids) + count - 1 - start)]
    was_aborted = reply["meta_info"]["finish_reason"]["type"] == "abort"
    # One token's experts are never all the same, so zeros are a buffer that nothing wrote to.
    if (len(rows) and row_shape[1] > 1 and not rows.any()) or (not encoded and not was_aborted):
        raise MilesError(
            "its MoE kernels do not report their routes. Choose others with --sglang-moe-runner-backend, "
            "or set --disable-rollout-routing-replay."
        )
    return Record(start, rows.astype(numpy.int16))


def generation_of(reply: Any, request: GenerationRequest, labels: Labels, model: ModelInfo) -> Generation:
    details = reply["meta_info"]
    ending = details["finish_reason"]
    if status := ending.get("status_code"):
        error = Overloaded if status in (429, 503) else Faltered if status >= 500 else Refused
        raise error(f"it gave up on a request with {status}: {ending.get('message')}")
    scored = details.get("output_token_logprobs") or []
    tokens, logprobs = [entry[1] for entry in scored], [entry[0] for entry in scored]
    versions = [
        labels.version(span["version"])
        for span in details.get("weight_versions") or ()
        for _ in range(span["start"], span["end"])
    ]
    if None in logprobs:
        raise MilesError("the model's logits are not finite. Its weights have diverged: try a lower --lr.")
    if tokens != (reply.get("output_ids") or []) or len(versions) != len(tokens):
        raise MilesError(f"its reply of {len(reply['output_ids'])} tokens lacks a log-prob or a version for each.")
    if not tokens and ending["type"] != "abort":
        raise MilesError(f"it ended a request without a token, as {ending}.")
    if tokens:
        _check_prompt(reply, request)
    count, finish = _end_of(tokens, request, model)
    return Generation(tokens[:count], logprobs[:count], finish, versions[:count], details.get("cached_tokens") or 0)


def _check_prompt(reply: Any, request: GenerationRequest) -> None:
    count = reply["meta_info"].get("prompt_tokens")
    if count != len(request.token_ids) or (request.attachments and reply.get("prompt_token_ids") != request.token_ids):
        raise MilesError(f"it computed on {count} prompt tokens that are not the request's {len(request.token_ids)}.")


def _end_of(
    tokens: list[int], request: GenerationRequest, model: ModelInfo
) -> tuple[int, Literal["stop", "length", "interrupted"]]:
    """Judge the end here, as SGLang stops at more tokens than it is told to, and misses a stop text across a pause."""
    sampling = request.sampling
    seen = request.token_ids[len(request.token_ids) - request.resumed :]
    whole = model.tokenizer.decode(seen + tokens, clean_up_tokenization_spaces=False) if sampling.stop else ""
    stops, stop_tokens = [stop for stop in sampling.stop if stop in whole], set(sampling.stop_token_ids)
    for count, token in enumerate(tokens, 1):
        seen.append(token)
        if token in stop_tokens or model.ends_in_stop(seen, stops):
            return count, "stop"
    return len(tokens), "length" if len(tokens) >= sampling.max_tokens else "interrupted"
