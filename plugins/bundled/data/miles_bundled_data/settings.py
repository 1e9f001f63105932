"""Where the prompts are, and how they are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from miles_bundled_data.names import with_stems
from miles_core import InputError, setting

SHAREGPT_KEYS = ("conversations", "conversation")
INPUT_KEYS = ("prompt", "messages", "input", "instruction", "question", "problem", "query", *SHAREGPT_KEYS)
LABEL_KEYS = (
    "label",
    "reward_model.ground_truth",
    "answer",
    "final_answer",
    "ground_truth",
    "solution",
    "target",
    "completion",
    "output",
)
METADATA_KEYS = ("metadata", "extra_info")
RESPONSE_KEYS = ("response", "completion")


@dataclass(frozen=True)
class SetSettings:
    """One of several datasets. What is unset is as in the section `data`."""

    path: str | None = setting(
        None, "Its rows. Unset: the file of this name that the flag gave.", kind="input_path", is_data=True
    )
    reward: Mapping[str, float] = setting(
        {}, "Its reward, or several with their weights. Unset: the run's.", kind="reward"
    )
    input_key: str | None = setting(None, "As --input-key.")
    label_key: str | None = setting(None, "As --label-key.")
    metadata_key: str | None = setting(None, "As --metadata-key.")
    tool_key: str | None = setting(None, "As --tool-key.")
    multimodal_keys: Mapping[str, object] = setting({}, "As --multimodal-keys.")
    apply_chat_template: bool | None = setting(None, "As --apply-chat-template.")
    chat_template_kwargs: Mapping[str, object] = setting({}, "They are added to --apply-chat-template-kwargs.")
    max_prompt_len: int | None = setting(None, "As --rollout-max-prompt-len.", minimum=1)


@dataclass(frozen=True)
class TrainingSet(SetSettings):
    weight: float | None = setting(
        None,
        "How often it is drawn from. Unset: 1 if another has a weight above 0, and else its number of rows.",
        minimum=0,
    )


@dataclass(frozen=True)
class DataSettings:
    """The prompts. Evaluation sets are read in the same way."""

    section: ClassVar[str] = "data"
    path: str | tuple[str, ...] | None = setting(
        None,
        "The training prompts: a JSON Lines, JSON, Parquet, CSV or TSV file, a folder, a glob, "
        "or a Hugging Face dataset as OWNER/NAME[:CONFIG[:SPLIT]]. Several are mixed, each under the stem of its name.",
        flag="--prompt-data",
        kind="input_path",
        is_data=True,
        pairs=with_stems,
    )
    sets: Mapping[str, TrainingSet] = setting({}, "Datasets to mix, by name.", replaces="data.path")
    readers: tuple[str, ...] = setting((), "Providers of rows that are in no file. Those of loaded plugins are on.")
    input_key: str | None = setting(
        None,
        f"The column with a text or a list of messages. Unset: whichever there is of {', '.join(INPUT_KEYS)}.",
        flag="--input-key",
    )
    label_key: str | None = setting(
        None, f"The column with the answer. Unset: the first of {', '.join(LABEL_KEYS)}.", flag="--label-key"
    )
    metadata_key: str | None = setting(
        None,
        f"The column with an object for rewards to read. Unset: {' or '.join(METADATA_KEYS)}.",
        flag="--metadata-key",
    )
    tool_key: str | None = setting(
        None, "The column with tool schemas for the chat template. Unset: tools.", flag="--tool-key"
    )
    multimodal_keys: Mapping[str, object] = setting(
        {},
        'The column with the images, or a list of columns, as {"image": "COLUMN"}. Unset: image, images or the like.',
        flag="--multimodal-keys",
    )
    apply_chat_template: bool = setting(
        False, "Make a text the user's turn of a chat. Messages always get the template.", flag="--apply-chat-template"
    )
    chat_template_kwargs: Mapping[str, object] = setting(
        {}, "Variables for the chat template. The flag takes a JSON object.", flag="--apply-chat-template-kwargs"
    )
    max_prompt_len: int | None = setting(
        None,
        "Longer prompts are left out and counted. In an evaluation they do not pass. Unset: the context less one.",
        flag="--rollout-max-prompt-len",
        minimum=1,
    )
    shuffle: bool = setting(
        False, "Draw the prompts in a new order in each epoch.", flag="--rollout-shuffle", fixed=True
    )

    def __post_init__(self) -> None:
        for kind in self.multimodal_keys.keys() - {"image"}:
            raise InputError(f"--multimodal-keys has {kind!r}, but a model can be shown only text and images.")
        if not all(isinstance(key, str) and key for key in self.image_keys or ()):
            raise InputError("""--multimodal-keys takes a column's name or a list of them, as '{"image": "photo"}'.""")

    @property
    def image_keys(self) -> list[Any] | None:
        """It is None if the image columns are to be found by their names."""
        if (keys := self.multimodal_keys.get("image")) is None:
            return None
        return list(keys) if isinstance(keys, list | tuple) else [keys]

    @property
    def likely_columns(self) -> list[str]:
        """The names by which a table's header is known."""
        given = (self.input_key, self.label_key, self.metadata_key, self.tool_key)
        return [*filter(None, given), *INPUT_KEYS, *LABEL_KEYS, *METADATA_KEYS, *RESPONSE_KEYS]
