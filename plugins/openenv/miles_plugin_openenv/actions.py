"""How replies become actions, and observations become turns."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any

from miles_bundled_chat import Content, Message, Reply, Tools, content_of, joined, shortened

from miles_core import Episode, InputError, MilesError, load_function
from miles_plugin_openenv.errors import ActionFailed, CapHit, Forfeit, InvalidAction, SandboxError
from miles_plugin_openenv.observed_images import split_off_images
from miles_plugin_openenv.session import LIST_TOOLS, RefusedAction, Session, Step
from miles_plugin_openenv.settings import EnvironmentSettings

_FENCED = re.compile(r"```(?:[\w+-]*[ \t\r]*\n)?(.*?)(?:```|\Z)", re.DOTALL)
# OpenEnv's tbench2_env says this of tests that crashed or timed out, which the agent's work can make them do.
_NO_REWARD_WRITTEN = "reward.txt missing"


class Actions(ABC):
    """One serves all episodes."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        self._settings = settings
        self._own_action = settings.action_path and load_function(settings.action_path, "--openenv-action-path")
        path = settings.observation_path
        self._own_content = path and load_function(path, "--openenv-observation-path")

    def check_row(self, episode: Episode) -> None:  # noqa: B027
        """Before it gets a sandbox."""

    def check_step(self, action: dict[str, Any], step: Step) -> None:  # noqa: B027
        """Raise `Forfeit` or `SandboxError` if the observation reports one. It sees an agent's own steps too."""

    async def tools(self, session: Session) -> Tools:
        return []

    def opening(self, session: Session) -> Content:
        return self._content(session.first.observation)

    @abstractmethod
    async def act(self, session: Session, reply: Reply) -> list[Message] | None:
        """Return the environment's answer, or None if the agent says that it has finished."""

    async def finish(self, session: Session) -> None:  # noqa: B027
        """It is called after the agent's last action, unless the environment is done."""

    def _default_content(self, observation: dict[str, Any]) -> Content:
        """Metadata is left out, as environments keep answers and diagnostics in it."""
        observation, images = split_off_images(observation)
        shown = {key: value for key, value in observation.items() if key != "metadata" and value not in (None, "")}
        return joined([images, _as_text(*shown.values()) if len(shown) == 1 else _as_text(shown) if shown else ""])

    def _content(self, observation: dict[str, Any]) -> Content:
        if not self._own_content:
            return self._default_content(observation)
        content = content_of(given := self._own_content(observation))
        if isinstance(content, str) and not isinstance(given, str):
            raise MilesError(f"--openenv-observation-path returned {given!r:.80}, not a text or images with texts.")
        return content

    def _answer(self, step: Step) -> Content:
        return shortened(self._content(step.observation) or "(no output)", self._settings.max_observation_chars)

    def _custom_action(self, reply: Reply) -> dict[str, Any] | None:
        assert self._own_action
        if not isinstance(action := self._own_action(reply), dict | None):
            raise MilesError(f"--openenv-action-path returned {action!r:.80}, not a dict or None.")
        return action


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class TextActions(Actions):
    _key: str | None = None

    async def act(self, session: Session, reply: Reply) -> list[Message] | None:
        if not self._own_action:
            step = await self._send_text(session, reply.text.strip())
        elif (action := self._custom_action(reply)) is not None:
            step = await session.step(action)
        else:
            return None
        return [{"role": "user", "content": self._answer(step)}]

    async def _send_text(self, session: Session, text: str) -> Step:
        self._key = self._key or self._settings.action_key or _text_field(await session.action_schema())
        try:
            return await session.step({self._key: text})
        except RefusedAction as refusal:
            if refusal.has_wrong_fields:
                raise InputError(
                    f"The server takes no action with just the field {self._key!r}. {refusal}. "
                    "Give --openenv-action-key or --openenv-action-path."
                ) from None
            raise


def _text_field(schema: dict[str, Any]) -> str:
    fields = schema.get("properties", {})
    texts = [name for name, field in fields.items() if field.get("type") == "string" and "const" not in field]
    found = [name for name in texts if name in schema.get("required", ())] or texts
    if "tool_name" in fields or len(found) != 1:
        raise InputError(
            f"The server's action has the fields {', '.join(fields)}. Say which takes the reply with "
            "--openenv-action-key, or give --openenv-actions or --openenv-action-path."
        )
    return str(found[0])


class ToolActions(Actions):
    def check_step(self, action: dict[str, Any], step: Step) -> None:
        error = step.observation.get("error")
        if isinstance(error, dict) and error.get("error_type") == "transport_error":
            raise SandboxError(f"the tool {action.get('tool_name')!r} is out of reach: {error.get('message')}")

    async def tools(self, session: Session) -> Tools:
        try:
            listed = (await session.step(LIST_TOOLS, by_agent=False)).observation
        except RefusedAction:
            raise InputError("The server has no MCP tools, so it cannot take --openenv-actions tools.") from None
        except CapHit as hit:
            raise SandboxError(f"listing the tools alone reaches the cap on {hit.cap}") from None
        # The agent has done nothing yet.
        session.rewards.clear()
        if not listed.get("tools"):
            raise SandboxError(f"the server lists no tools: {listed!s:.500}")
        functions = (
            {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}
            for tool in listed["tools"]
        )
        return [{"type": "function", "function": function} for function in functions]

    async def act(self, session: Session, reply: Reply) -> list[Message] | None:
        if reply.fault:
            raise InvalidAction(reply.fault)
        answers = []
        for call, sent in zip(reply.tool_calls, reply.message.get("tool_calls", ()), strict=True):
            step = await session.step({"type": "call_tool", "tool_name": call.name, "arguments": call.arguments})
            answer = {"role": "tool", "tool_call_id": sent["id"], "name": call.name, "content": self._answer(step)}
            answers.append(answer | {"is_error": True} if step.observation.get("error") else answer)
            if step.done:
                break
        return answers or None

    def _default_content(self, observation: dict[str, Any]) -> Content:
        if "tool_name" not in observation:
            return super()._default_content(observation)
        if error := observation.get("error"):
            return f"Error: {error['message']}"
        result = observation.get("result")
        if isinstance(result, dict) and isinstance(result.get("content"), list):
            return joined(map(_of_mcp, result["content"]), "\n")
        return _as_text(result)


def _of_mcp(part: dict[str, Any]) -> Content:
    if part.get("type") == "image":
        return [{"type": "image", "data": part.get("data")}]
    return str(part.get("text", f"[{part.get('type')}]"))


class TerminalActions(Actions):
    def check_row(self, episode: Episode) -> None:
        if not isinstance(episode.metadata.get("task_id"), str):
            raise InputError(f"Row {episode.prompt.row} needs the name of a task, as text in metadata.task_id.")

    def opening(self, session: Session) -> str:
        if "instruction" not in session.first.observation:
            raise InputError("The server gives no instruction, so it cannot take --openenv-actions terminal.")
        return str(session.first.observation["instruction"])

    async def act(self, session: Session, reply: Reply) -> list[Message] | None:
        if (action := self._custom_action(reply) if self._own_action else _command_in(reply.text)) is None:
            return None
        return [{"role": "user", "content": self._answer(await session.step(action))}]

    async def finish(self, session: Session) -> None:
        await session.step({"action_type": "evaluate"}, by_agent=False)

    def check_step(self, action: dict[str, Any], step: Step) -> None:
        info, error = step.observation.get("info") or {}, step.observation.get("error")
        if cap := info.get("cap"):
            raise CapHit(cap)
        if info.get("broke_tests"):
            raise Forfeit("the agent's work kept the tests from writing a reward", "broke_tests")
        if action.get("action_type") == "evaluate" and _NO_REWARD_WRITTEN in str(error):
            raise ActionFailed(f"the tests wrote no reward. {error}")
        # A server may fall back to another way of testing, or give 0 for an error of its own.
        is_verdict = step.reward is not None and not error and info.get("harness") == "tests/test.sh"
        if action.get("action_type") == "evaluate" and not is_verdict:
            raise SandboxError(f"the task's tests/test.sh gave no verdict. {error or info}")

    def _default_content(self, observation: dict[str, Any]) -> Content:
        status = (observation.get("info") or {}).get("exit_code")
        parts = [observation.get("output"), observation.get("error"), status and f"(exit status {status})"]
        return "\n".join(part.rstrip() for part in parts if part)


def _command_in(text: str) -> dict[str, Any] | None:
    fenced = _FENCED.search(text)
    command = (fenced[1] if fenced else text).strip()
    has_finished = not command or command == "TASK_COMPLETE" or (not fenced and "TASK_COMPLETE" in command)
    return None if has_finished else {"action_type": "exec", "command": command}


def actions_for(settings: EnvironmentSettings) -> Actions:
    kinds: dict[str, type[Actions]] = {"text": TextActions, "tools": ToolActions, "terminal": TerminalActions}
    return kinds[settings.actions](settings)
