"""Real OpenEnv servers for the tests. As a script, it serves them all on the socket that it is given."""

import base64
import contextlib
import io
import os
import socket
import sys
import time

sys.modules.setdefault("gradio", None)

import uvicorn  # noqa: E402
from fastapi import FastAPI  # noqa: E402
from fastmcp import FastMCP  # noqa: E402
from fastmcp.utilities.types import Image as McpImage  # noqa: E402
from openenv.core import env_server as openenv  # noqa: E402
from PIL import Image  # noqa: E402
from pydantic import Field, field_validator  # noqa: E402

counts = {"opened": 0, "closed": 0}


class Say(openenv.Action):
    message: str = Field(max_length=20)

    @field_validator("message")
    @classmethod
    def is_polite(cls, message):
        if message == "rude":
            raise ValueError("be polite")
        return message


class Heard(openenv.Observation):
    text: str = ""


class Adding(openenv.Environment):
    """Pays each number that it is told, and is done at `stop`."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state = openenv.State()

    def __init__(self):
        super().__init__()
        counts["opened"] += 1

    def reset(self, seed=None, opening="Go.", **_):
        if opening == "raise":
            raise RuntimeError("no such level")
        return Heard(text=opening.format(seed=seed), metadata={"answer": "hidden"})

    def step(self, action, **_):
        word, _, rest = action.message.partition(" ")
        if word == "raise":
            raise ValueError(rest or "an illegal move")
        if word == "outage":
            raise RuntimeError("NoVerdict: the database is gone")
        if word == "exit":
            sys.exit()
        if word == "crash":
            os._exit(3)
        if word == "misbuild":
            return Heard(text=5)
        if word == "confuse":
            Say(message=5)
        if word == "sleep":
            time.sleep(float(rest))
        if word == "long":
            return Heard(text="start" + "x" * 9000 + "end")
        if word == "token":
            return Heard(text="It is the-server-token.")
        with contextlib.suppress(ValueError):
            return Heard(text=f"paid {word}", reward=float(word))
        return Heard(text=f"heard {word}", done=word == "stop")

    def close(self):
        counts["closed"] += 1


class Safe(openenv.MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = openenv.State()

    def __init__(self):
        tools = FastMCP("safe")

        @tools.tool
        def multiply(a: int, b: int) -> int:
            """Multiplies."""
            return a * b

        @tools.tool
        def unlock(code: int) -> str:
            """Opens the safe."""
            return "open" if code == 42 else "shut"

        super().__init__(tools)

    def reset(self, **_):
        return openenv.Observation()

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if getattr(action, "tool_name", None) == "unlock" and not observation.error:
            observation.done, observation.reward = True, 0.75 * (observation.result.data == "open")
        return observation

    def _step_impl(self, action, **_):
        raise ValueError("only tools")


class Code(openenv.Action):
    code: str


class Python(Adding):
    """Runs the model's code in the server's own process."""

    def step(self, action, **_):
        with contextlib.redirect_stdout(printed := io.StringIO()):
            try:
                exec(action.code, {"os": os})
            except Exception as error:
                print(type(error).__name__)
        return Heard(text=printed.getvalue(), reward=0.5)


class Command(openenv.Action):
    action_type: str = "exec"
    command: str = ""


class Printed(openenv.Observation):
    instruction: str = ""
    output: str = ""
    error: str = ""
    info: dict = Field(default_factory=dict)


class Terminal(Adding):
    """Answers as terminal tasks do, but runs nothing. It asks for `touch done`."""

    def reset(self, task_id="", **_):
        self.task, self.commands = task_id, []
        return Printed(instruction="Do it.")

    def step(self, action, **_):
        if action.action_type == "evaluate":
            if self.task == "strict" and not self.commands:
                raise RuntimeError("the tests left no number")
            if "hang the tests" in self.commands:
                time.sleep(2)
            if "break the tests" in self.commands:
                return Printed(error="canonical harness produced no verdict (reward.txt missing after tests ran)")
            harness = "guessing" if self.task == "broken" else "tests/test.sh"
            return Printed(done=True, reward="touch done" in self.commands, info={"harness": harness})
        if action.command == "yes":
            return Printed(done=True, reward=0, info={"cap": "output"})
        self.commands.append(action.command)
        return Printed(output=f"ran {action.command}\n", info={"exit_code": int(action.command == "false")})


def painted(colour):
    Image.new("RGB", (32, 32), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class Seen(Heard):
    screenshot: str | list = ""


class Painting(Adding):
    """Shows the colour that it is told, and repeats anything else."""

    def reset(self, opening="Go.", **_):
        file = painted("white")[: 60 if opening == "broken" else None]
        return Seen(text=opening, screenshot=base64.b64encode(file).decode())

    def step(self, action, **_):
        shown = {
            "red": "data:image/png;base64," + base64.b64encode(painted("red")).decode(),
            "blue": [[[0, 0, 255]] * 32] * 32,
            "broken": base64.b64encode(painted("red")[:60]).decode(),
            "path": "secret.png",
        }
        message = action.message
        return Seen(text=message, screenshot=shown.get(message, ""), reward=0.5, done=message == "stop")


class Camera(Safe):
    def __init__(self):
        tools = FastMCP("camera")

        @tools.tool
        def paint(colour: str):
            """Paints."""
            return ["Here:", McpImage(data=painted(colour), format="png")]

        openenv.MCPEnvironment.__init__(self, tools)


python = openenv.create_fastapi_app(Python, Code, Heard)

if __name__ == "__main__":
    app = FastAPI()
    app.mount("/adding", openenv.create_fastapi_app(Adding, Say, Heard, max_concurrent_envs=64))
    app.mount("/two", openenv.create_fastapi_app(Adding, Say, Heard, max_concurrent_envs=2))
    app.mount("/terminal", openenv.create_fastapi_app(Terminal, Command, Printed, max_concurrent_envs=8))
    safe = openenv.create_fastapi_app(Safe, openenv.CallToolAction, openenv.CallToolObservation, max_concurrent_envs=8)
    app.mount("/safe", safe)
    app.mount("/painting", openenv.create_fastapi_app(Painting, Say, Seen, max_concurrent_envs=8))
    camera = openenv.create_fastapi_app(
        Camera, openenv.CallToolAction, openenv.CallToolObservation, max_concurrent_envs=8
    )
    app.mount("/camera", camera)
    app.get("/counts")(lambda: counts)
    ping = float(sys.argv[2])
    config = uvicorn.Config(app, log_level="critical", ws_ping_interval=ping, ws_ping_timeout=5 * ping)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
