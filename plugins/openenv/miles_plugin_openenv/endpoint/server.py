"""The server of one episode, on loopback and behind a token. It routes requests and notes how they ended."""

import asyncio
import json
import re
import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiohttp import web
from miles_bundled_chat import Chat, ChatEnded, PromptTooLong, TakesNoImages
from miles_bundled_vision import ImageError

from miles_core import MilesError, is_outage
from miles_plugin_openenv.endpoint.api import MODEL, OVERFLOW, Api, Json, Problem
from miles_plugin_openenv.endpoint.completions import Completions
from miles_plugin_openenv.endpoint.messages import Messages
from miles_plugin_openenv.endpoint.responses import Responses

_LARGEST_REQUEST = 64 << 20
# Anthropic's clients add a /v1 of their own to the one that base_url ends in.
_VERSIONS = re.compile(r"\A(/+v1)*/+")
_SERVED = (
    "POST /v1/chat/completions, /v1/responses, /v1/responses/input_tokens, /v1/messages and /v1/messages/count_tokens, "
    "and GET /v1/models and /v1/responses/ID"
)
# It has the fields of both vendors, whose clients ask at the same path.
_MODEL_ENTRY = {"id": MODEL, "object": "model", "created": 0, "owned_by": "miles"} | {
    "type": "model",
    "display_name": "The policy",
    "created_at": "1970-01-01T00:00:00Z",
    "lifecycle": "active",
}


class Endpoint:
    base_url: str

    def __init__(self, chat: Chat) -> None:
        self.api_key = f"sk-{secrets.token_urlsafe(24)}"
        self.request_kwargs = {"model": MODEL}
        self.cap: str | None = None
        """This is the one that last refused a request, or else `cut_off` if any reply was."""
        self.refusal: str | None = None
        """It says why the last request for a reply was invalid."""
        self.failure: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        """This is the engine's or the renderer's, which no agent may hide by catching its status code."""
        self._chat, self._one_at_a_time = chat, asyncio.Lock()
        self._completions, self._responses, self._messages = Completions(), Responses(), Messages()
        self._requests: set[asyncio.Task[Any]] = set()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application(client_max_size=_LARGEST_REQUEST)
        app.router.add_route("*", "/{path:.*}", self._handle)
        # A client that gives up must not leave a reply to be sampled, and trained on, that nobody read.
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
            try:
                await web.SockSite(runner, listener).start()
                yield
            finally:
                for request in self._requests:
                    request.cancel()
                await runner.cleanup()

    async def _handle(self, request: web.Request) -> web.Response:
        path = _VERSIONS.sub("", request.path).rstrip("/").split("/")
        is_anthropic = path[0] == "messages" or "anthropic-version" in request.headers
        task = asyncio.current_task()
        assert task is not None
        self._requests.add(task)
        try:
            outcome = self._check_token(request) or await self._route(request, path)
        finally:
            self._requests.discard(task)
        if not isinstance(outcome, Problem):
            return outcome
        error = (self._messages if is_anthropic else self._completions).error(outcome)
        return web.json_response(error, status=outcome.status, headers={"x-should-retry": "false"})

    def _check_token(self, request: web.Request) -> Problem | None:
        for header, expected in (("Authorization", f"Bearer {self.api_key}"), ("x-api-key", self.api_key)):
            if secrets.compare_digest(request.headers.get(header, "").encode(errors="replace"), expected.encode()):
                return None
        advice = "Send the api_key that the agent function is given, as a bearer token or in x-api-key."
        return Problem(401, "invalid_api_key", advice)

    async def _route(self, request: web.Request, path: list[str]) -> web.Response | Problem:
        match request.method, path:
            case "POST", ["chat", "completions"]:
                return await self._reply(request, self._completions)
            case "POST", ["responses"]:
                return await self._reply(request, self._responses)
            case "POST", ["messages"]:
                return await self._reply(request, self._messages)
            case "POST", ["responses", "input_tokens"]:
                return await self._count(request, self._responses, object="response.input_tokens")
            case "POST", ["messages", "count_tokens"]:
                return await self._count(request, self._messages)
            case "GET", ["responses", name]:
                if name not in self._responses.stored:
                    return Problem(404, "not_found", f"This episode has stored no response {name:.80}.")
                return web.json_response(self._responses.stored[name])
            case "GET", ["models"]:
                page = {"object": "list", "has_more": False, "first_id": MODEL, "last_id": MODEL}
                return web.json_response({**page, "data": [_MODEL_ENTRY]})
            case "GET", ["models", *_]:
                return web.json_response(_MODEL_ENTRY)
        # This is no refusal, since command-line agents try paths that they can do without.
        asked = f"{request.method} {request.path:.200}"
        return Problem(404, "unknown_url", f"An episode's endpoint does not serve {asked}. It serves {_SERVED}.")

    async def _reply(self, request: web.Request, api: Api) -> web.Response | Problem:
        try:
            question = api.question(body := await _body_of(request))
            async with self._one_at_a_time:
                reply = await self._chat.reply(question.messages, question.tools, question.max_tokens, question.stop)
        except ChatEnded as end:
            self.cap, self.refusal = end.cap, None
            return Problem(400, OVERFLOW if end.cap == "context" else "episode_ended", str(end))
        except (ImageError, TakesNoImages) as error:
            # The model may have had its agent open any file, which must not end the run.
            self.refusal = _as_a_sentence(error)
            return Problem(400, "invalid_request", self.refusal)
        except Exception as error:
            if isinstance(error, MilesError) or is_outage(error):
                if not self.failure.done():
                    self.failure.set_result(error)
                return Problem(500, "engine_failed", "The model could not answer, so the episode has ended.")
            # A chat template may refuse a conversation with any error.
            self.refusal = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
            return Problem(400, OVERFLOW if isinstance(error, PromptTooLong) else "invalid_request", self.refusal)
        self.cap, self.refusal = self.cap or ("cut_off" if reply.truncated else None), None
        answer = api.answer(body, reply)
        if not body.get("stream"):
            return web.json_response(answer)
        # A reply is whole before it is sent, since only then can its tool calls be told from its text.
        return web.Response(text="".join(api.events(body, answer)), content_type="text/event-stream")

    async def _count(self, request: web.Request, api: Api, **fields: str) -> web.Response | Problem:
        try:
            question = api.question(await _body_of(request))
            count = self._chat.count(question.messages, question.tools)
        except Exception as error:
            return Problem(400, "invalid_request", _as_a_sentence(error))
        return web.json_response({**fields, "input_tokens": count})


def _as_a_sentence(error: Exception) -> str:
    return f"an image {error}" if isinstance(error, ImageError) else str(error)


async def _body_of(request: web.Request) -> Json:
    try:
        body = json.loads(await request.read())
    except web.HTTPRequestEntityTooLarge:
        raise ValueError(f"the request is larger than {_LARGEST_REQUEST >> 20} MiB") from None
    except Exception as error:
        # Its own error could pass for an outage, which a program in the sandbox must not be able to cause.
        raise ValueError(f"the request is not JSON: {error}") from None
    if not isinstance(body, dict):
        raise ValueError("the request must be a JSON object")
    return body
