"""The plugin's settings, a section for each job."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar

from miles_core import Config, setting


def has_environment(config: Config) -> bool:
    if SandboxSettings.section not in config.sections:
        return False
    if config.providers["sandbox"] != ("bubblewrap",):
        return True
    bubblewrap = config.section(BubblewrapSettings)
    return bubblewrap.app is not None or bubblewrap.tasks is not None


def has_tasks(config: Config) -> bool:
    return BubblewrapSettings.section in config.sections and config.section(BubblewrapSettings).tasks is not None


def has_agent_inside(config: Config) -> bool:
    return config.providers.get("episode") == ("agent_command",)


def action_seconds(config: Config) -> float:
    return config.section(EnvironmentSettings).max_seconds or config.rollout.episode_timeout / 2


def _plays_turns(config: Config) -> bool:
    return config.providers["episode"] == ("openenv",)


_IN_ENVIRONMENT = ("there is an environment", has_environment)
_WITHOUT_AGENT = ("no agent function is given", _plays_turns)
_WITH_TEXT = (
    "the plugin's own turns send text actions",
    lambda config: (
        _plays_turns(config) and (own := config.section(EnvironmentSettings)).actions == "text" and not own.action_path
    ),
)
_WITHOUT_TOOLS = (
    "the plugin's own turns send text or terminal actions",
    lambda config: _plays_turns(config) and config.section(EnvironmentSettings).actions != "tools",
)
_WITH_OWN_EPISODE = ("the episode is one of the plugin's", lambda config: SandboxSettings.section in config.sections)
_WITH_TASKS = ("--openenv-tasks is given", has_tasks)
_WITH_COMMANDS = (
    "--openenv-tasks is given without --agent-command",
    lambda config: has_tasks(config) and not has_agent_inside(config),
)


def _in_bubblewrap(condition: tuple[str, Callable[[Config], bool]]) -> tuple[str, Callable[[Config], bool]]:
    """Containers read the section `bubblewrap` too, for its folder of tasks alone."""
    words, holds = condition
    return f"{words} and the sandbox is bubblewrap", lambda c: c.providers["sandbox"] == ("bubblewrap",) and holds(c)


_ENCLOSED = _in_bubblewrap(_IN_ENVIRONMENT)
_WITH_MOUNTS = _in_bubblewrap(
    (
        "--openenv-app or --agent-command is given",
        lambda config: config.section(BubblewrapSettings).app is not None or has_agent_inside(config),
    )
)


@dataclass(frozen=True)
class EnvironmentSettings:
    """How an episode drives an OpenEnv server."""

    section: ClassVar[str] = "openenv"
    actions: str = setting(
        "text",
        "What a reply is: the text of an action, calls of MCP tools, or a shell command. "
        "--openenv-tasks defaults to terminal.",
        choices=("text", "tools", "terminal"),
        only_if=_IN_ENVIRONMENT,
    )
    action_key: str | None = setting(
        None, "The action's field that takes the reply. Unset: its only text field.", only_if=_WITH_TEXT
    )
    action_path: str | None = setting(
        None,
        "`fn(reply)`, which returns the action as a dict, or None to end the episode.",
        kind="dotted_path",
        only_if=_WITHOUT_TOOLS,
    )
    observation_path: str | None = setting(
        None, "`fn(observation)`, which returns the text or images to show.", kind="dotted_path", only_if=_WITHOUT_AGENT
    )
    max_observation_chars: int = setting(
        4000, "A longer answer to an action loses its middle.", minimum=20, only_if=_WITHOUT_AGENT
    )
    max_seconds: float | None = setting(
        None,
        "The cap on the time that an episode's actions take in all. Unset: half of --rollout-episode-timeout.",
        above=0,
        only_if=_IN_ENVIRONMENT,
    )
    reward: str = setting(
        "sum", "Add up the rewards of the steps, or take the last.", choices=("sum", "last"), only_if=_IN_ENVIRONMENT
    )
    forfeit_reward: float = setting(
        0.0, "The most that an agent scores which reaches a cap, causes an error, or stops before any reward."
    )
    queue_timeout: float = setting(
        1800.0,
        "Seconds to wait for a full server, not counting a queue that moves, or for a quota that the run uses up.",
        above=0,
        only_if=_IN_ENVIRONMENT,
    )


@dataclass(frozen=True)
class AgentSettings:
    """The episodes `agent` and `agent_command`."""

    section: ClassVar[str] = "agent"
    path: str | None = setting(
        None,
        "Your agent, which is given an OpenAI-compatible endpoint for each episode.",
        flag="--custom-agent-function-path",
        kind="dotted_path",
    )
    command: str | None = setting(
        None, "Your agent as a shell command, which runs in the sandbox of each task and reads the task as its input."
    )


@dataclass(frozen=True)
class SandboxSettings:
    """Which sandboxes episodes get, and how fast."""

    section: ClassVar[str] = "sandbox"
    provider: str | None = setting(None, "bubblewrap, url, docker, daytona, or a plugin's.", flag="--sandbox")
    max_open: int = setting(64, "Most sandboxes at once. Other episodes wait.", minimum=1, only_if=_IN_ENVIRONMENT)
    max_starting: int = setting(4, "Most sandboxes that are being created.", minimum=1, only_if=_IN_ENVIRONMENT)
    starts_per_second: float | None = setting(None, "Most creations a second.", above=0, only_if=_IN_ENVIRONMENT)
    retries: int = setting(8, "How often a throttled creation is tried again.", minimum=0, only_if=_IN_ENVIRONMENT)
    retry_delay: float = setting(
        2.0, "Seconds before the first retry. It doubles up to 30, with jitter.", above=0, only_if=_IN_ENVIRONMENT
    )
    timeout: float = setting(
        600.0, "Seconds for a sandbox to open, to give a session, or to close.", above=0, only_if=_IN_ENVIRONMENT
    )


@dataclass(frozen=True)
class BubblewrapSettings:
    """The sandbox `bubblewrap`. Its caps are for each episode."""

    section: ClassVar[str] = "bubblewrap"
    app: str | None = setting(
        None,
        "The ASGI app of an OpenEnv server, to start in each sandbox.",
        flag="--openenv-app",
        kind="dotted_path",
        only_if=_in_bubblewrap(_WITH_OWN_EPISODE),
    )
    tasks: str | None = setting(
        None,
        "A folder of terminal tasks, also for the sandboxes docker and daytona.",
        flag="--openenv-tasks",
        kind="input_path",
        only_if=_WITH_OWN_EPISODE,
    )
    mounts: tuple[str, ...] = setting(
        (), "Host paths that the app or the agent's command may read.", kind="input_path", only_if=_WITH_MOUNTS
    )
    variables: Mapping[str, str] = setting({}, "Environment variables to set inside.", only_if=_ENCLOSED)
    memory_mb: int = setting(2048, "The cap on memory, of all processes.", minimum=16, only_if=_ENCLOSED)
    processes: int = setting(256, "The cap on processes and threads.", minimum=8, only_if=_ENCLOSED)
    disk_mb: int = setting(1024, "The cap on files, which are held in memory.", minimum=1, only_if=_ENCLOSED)
    output_kb: int = setting(16384, "The cap on what a command or the app prints.", minimum=1, only_if=_ENCLOSED)
    command_timeout: float = setting(
        120.0, "The cap on the seconds of one command.", above=0, only_if=_in_bubblewrap(_WITH_COMMANDS)
    )
    run_solutions: bool = setting(
        True,
        "Before a task's first episode, check that its solution passes its tests.",
        flag="--bubblewrap-skip-solutions",
        only_if=_in_bubblewrap(_WITH_TASKS),
    )


@dataclass(frozen=True)
class ServerSettings:
    """The sandbox `url`."""

    section: ClassVar[str] = "openenv_server"
    url: str | None = setting(
        None, "An OpenEnv server that is already running.", flag="--openenv-url", only_if=_WITH_OWN_EPISODE
    )
    token_variable: str | None = setting(
        None, "The environment variable that holds its bearer token.", flag="--openenv-token-variable"
    )


@dataclass(frozen=True)
class ContainerSettings:
    """The sandboxes `docker` and `daytona`."""

    section: ClassVar[str] = "container"
    image: str | None = setting(
        None,
        "An image that serves OpenEnv on port 8000. A row's `metadata.image` wins. "
        "With --openenv-tasks, the image of tasks that have none.",
    )
    variables: Mapping[str, str] = setting({}, "Environment variables to set inside. The run folder keeps them.")
    secrets: tuple[str, ...] = setting((), "Names of environment variables to pass on, and to keep out of logs.")
    network: bool = setting(False, "Let the model's code use the network. On Docker, that leads to this machine too.")
    cpus: float | None = setting(None, "The cap on cores. Unset: what a task asks for, or 1.", above=0)
    memory_mb: int | None = setting(None, "The cap on memory. Unset: what a task asks for, or 2048.", minimum=16)
    disk_mb: int | None = setting(
        None, "The cap on the disk, or on Docker on each file. Unset: what a task asks for, or 4096.", minimum=1
    )
    command_timeout: float = setting(120.0, "The cap on the seconds of one command.", above=0, only_if=_WITH_COMMANDS)
    run_solutions: bool = setting(
        True,
        "Before a task's first episode, check that its solution passes its tests.",
        flag="--container-skip-solutions",
        only_if=_WITH_TASKS,
    )
    keep_processes: bool = setting(
        False,
        "Leave the agent's processes running for the tests. They can then write the reward.",
        only_if=_WITH_TASKS,
    )


@dataclass(frozen=True)
class DockerSettings:
    """The sandbox `docker`."""

    section: ClassVar[str] = "docker"
    processes: int = setting(1024, "The cap on processes and threads.", minimum=8)
    options: tuple[str, ...] = setting((), "More options for `docker run`, such as `--runtime=runsc`.")


@dataclass(frozen=True)
class DaytonaSettings:
    """The sandbox `daytona`. Its key is read from DAYTONA_API_KEY."""

    section: ClassVar[str] = "daytona"
    command: str | None = setting(
        None,
        "What starts the server. Unset: as the image's openenv.yaml says.",
        only_if=("--openenv-tasks is not given", lambda config: not has_tasks(config)),
    )
    idle_minutes: int = setting(30, "Daytona deletes a sandbox whose run has been gone for this long.", minimum=1)


@dataclass(frozen=True)
class CodeSettings:
    """The reward `code`."""

    section: ClassVar[str] = "code"
    tests_key: str | None = setting(
        None, "The column of the tests. Unset: test_list, input_output, tests, test_cases or test, or else the label."
    )
    partial_credit: bool = setting(False, "Give the share of the tests that pass, and not only 1 for all of them.")
    timeout: float = setting(10.0, "The cap on the seconds of one test.", above=0, maximum=86400)
    memory_mb: int = setting(1024, "The cap on a program's memory.", minimum=64)
    concurrency: int | None = setting(None, "Most programs at once. Unset: one for each core.", minimum=1)
