"""Conversations of several turns, and the episode `tools`, in which the model calls the user's functions."""

from miles_bundled_chat.chat import Chat, ChatEnded, Chats, PromptTooLong, Reply
from miles_bundled_chat.chat_images import TakesNoImages
from miles_bundled_chat.content import Content, Part, images_in, joined, shortened, text_of
from miles_bundled_chat.messages import Message, Tools, add_for_the_user, opening_of
from miles_bundled_chat.settings import ChatSettings, ToolSettings
from miles_bundled_chat.terminal_chat import COMMAND
from miles_bundled_chat.tool_episodes import ToolEpisodes
from miles_bundled_chat.tool_results import content_of
from miles_bundled_chat.toolbox import load_tools
from miles_core import Command, Config, Provider, ToolCall, hookimpl

__all__ = [
    "Chat",
    "ChatEnded",
    "ChatSettings",
    "Chats",
    "Content",
    "Message",
    "Part",
    "PromptTooLong",
    "Reply",
    "TakesNoImages",
    "ToolCall",
    "Tools",
    "add_for_the_user",
    "content_of",
    "images_in",
    "joined",
    "opening_of",
    "shortened",
    "text_of",
]


@hookimpl
def miles_rollout() -> Provider:
    return Provider(
        "tools",
        ToolEpisodes,
        slot="episode",
        settings=ToolSettings,
        reads=(ChatSettings,),
        enabled_by="tools.functions",
        help="Chat turns in which the model calls your functions.",
    )


@hookimpl
def miles_commands() -> Command:
    return COMMAND


@hookimpl
def miles_check_config(config: Config) -> None:
    # `miles chat` reads the section too, and needs no tools.
    if ToolSettings.section in config.sections and "episode" in config.providers:
        load_tools(config.section(ToolSettings).functions)
