"""The prompts of --prompt-data, epoch after epoch."""

import base64
import hashlib
import json
import random
from array import array
from collections.abc import Sequence
from typing import Any

from loguru import logger

from miles_bundled_data.columns import Example
from miles_bundled_data.formats.store import RowStore
from miles_bundled_data.image_places import has_parts
from miles_bundled_data.names import label_of
from miles_bundled_data.prompts import UNNAMED, Converter, Examples, Naming, PromptMaker, template_arguments
from miles_bundled_data.settings import DataSettings
from miles_core import InputError, Prompt, RunContext, derive_seed

# Beyond any of these, a row is rendered and tokenised only when it is drawn.
EAGER_ROWS, EAGER_BYTES, EAGER_ROWS_WITH_IMAGES = 10_000, 10_000_000, 32


class FileSource:
    """It walks through all rows in the epoch's order, and passes over those that turn out to be too long."""

    def __init__(
        self,
        settings: DataSettings,
        context: RunContext,
        convert: Converter | None = None,
        naming: Naming = UNNAMED,
        epochs: int | None = None,
    ) -> None:
        assert isinstance(settings.path, str)
        self._path, self._settings, self._epochs = label_of(settings.path), settings, epochs
        self._maker, self._rows = PromptMaker(settings, context, convert, naming), RowStore()
        # With the name, so that datasets of one size are not shuffled alike.
        seeds = context.config.run.seed, context.config.rollout.seed
        self._seeds: tuple[int | str, ...] = (*seeds, naming.dataset) if naming.dataset else seeds
        self._order: tuple[int, Sequence[int]] | None = None
        self._position = self._passed_over = self._found_too_long = 0
        # Of the first epoch: what was given, and the positions of what was not, as text to keep the state cheap.
        self._digest, self._gaps = hashlib.sha256(), ""
        self._rendering: list[Any] | None = None

        examples = Examples(settings.path, settings, for_rewards=convert is None, context=context)
        too_long, measured, with_images = dict[int, str](), 0, 0
        for row, example in enumerate(examples):
            # At least one must fit, or drawing would never end.
            if row == measured and (
                len(too_long) == row
                or (row < EAGER_ROWS and self._rows.size < EAGER_BYTES and with_images < EAGER_ROWS_WITH_IMAGES)
            ):
                measured, with_images = measured + 1, with_images + (example.image_cells is not None)
                if self._maker.make(row, example) is None:
                    too_long[row] = example.origin
            else:
                self._maker.check_quickly(row, example)
            self._rows.append(example.row)
        self._columns, self._too_long = examples.columns, set(too_long)
        self._length = len(self._rows) - len(too_long)
        is_lazy = measured < len(self._rows)
        self._maker.report(self._path, list(too_long.values()), measured, "the first " if is_lazy else "")
        if is_lazy:
            message = "{} has {} rows. Beyond the first {}, their lengths are checked as they are drawn."
            logger.info(message, self._path, len(self._rows), measured)

    def __len__(self) -> int:
        """It is an upper bound where not all lengths are known from the start."""
        return self._length

    def draw(self) -> Prompt | None:
        while self._epochs is None or self._position < self._epochs * len(self._rows):
            row = self._row_at(self._position)
            example = self._example(row)
            # A row that raises has not been drawn, so it may be mended before a resume.
            prompt = None if row in self._too_long else self._maker.make(row, example, to_play=True)
            if self._position < len(self._rows) and prompt is None:
                self._gaps += f"{self._position} "
            elif self._position < len(self._rows):
                self._digest.update(self._identity(row, example))
            self._position += 1
            if prompt is not None:
                self._rendering = self._rendering or [row, _tokens_digest(prompt)]
                return prompt
            self._pass_over(row, example)
        return None

    def _pass_over(self, row: int, example: Example) -> None:
        self._passed_over += 1
        if row not in self._too_long:
            self._too_long.add(row)
            self._found_too_long += 1
            if len(self._too_long) == len(self._rows):
                # An engine can lower the context after the rows were measured.
                raise InputError(f"All {len(self._rows)} prompts of {self._path} are {self._maker.excess}.")
            if str(self._found_too_long).rstrip("0") == "1":
                message = "Left out {} as {}. That makes {} of the {} rows drawn."
                logger.warning(message, example.origin, self._maker.excess, self._passed_over, self._position)

    def _example(self, row: int) -> Example:
        return self._columns.example(self._rows[row])

    def _identity(self, row: int, example: Example) -> bytes:
        has_images = bool(example.image_cells) or has_parts(example.content)
        example = self._maker.images.identified(example) if has_images else self._columns.as_written(example.row)
        parts = [row, example.content, example.label, example.metadata, example.tools, example.template_variables]
        # Earlier releases read a file that the model is not shown as base64.
        return json.dumps(parts, sort_keys=True, default=lambda file: base64.b64encode(file).decode()).encode()

    def _row_at(self, position: int) -> int:
        epoch, place = divmod(position, len(self._rows))
        if not self._settings.shuffle:
            return place
        if self._order is None or self._order[0] != epoch:
            order = array("Q", range(len(self._rows)))
            random.Random(derive_seed(*self._seeds, "order", epoch)).shuffle(order)
            self._order = epoch, order
        return self._order[1][place]

    def step_metrics(self) -> dict[str, float]:
        return {"rollout/overlong_prompts": self._passed_over} if self._passed_over else {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows": len(self._rows),
            "position": self._position,
            "passed_over": self._passed_over,
            "digest": self._digest.hexdigest(),
            "gaps": self._gaps,
            "rendering": self._rendering,
            "follows_conventions": True,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only the rows that were given must be as they were."""
        if "sets" in state:
            raise self._refusal(f"it had the datasets {', '.join(state['sets'])}")
        count, position = len(self._rows), state["position"]
        digest, gaps = hashlib.sha256(), set(map(int, state["gaps"].split()))
        for earlier in range(min(position, count)):
            if earlier not in gaps:
                row = self._row_at(earlier)
                digest.update(self._identity(row, self._example(row)))
        is_resized = count != state["rows"]
        if digest.hexdigest() != state["digest"] or (is_resized and position > min(count, state["rows"])):
            cause = f"there were {state['rows']}, and now are {count}" if is_resized else "one that was drawn differs"
            raise self._refusal(f"{cause}. Rows that were not drawn yet may be edited in place")
        if (rendering := state["rendering"]) is not None:
            row, stored = rendering
            rendering = [row, _tokens_digest(self._maker.render(row, self._example(row))[0])]
            if rendering[1] != stored and (state.get("follows_conventions") or not self._needs_conventions(row)):
                raise self._refusal("the chat template, its variables or the tokenizer give other tokens")
        self._position, self._passed_over, self._digest = position, state["passed_over"], digest
        self._gaps, self._rendering = state["gaps"], rendering

    def _needs_conventions(self, row: int) -> bool:
        """Say whether its tokens may be other than the first release made of it, which rendered rows as written."""
        example, written = self._example(row), self._columns.as_written(self._rows[row])
        if (example.content, example.tools) != (written.content, written.tools):
            return True
        chat = [] if isinstance(example.content, str) else example.content
        is_continued = chat and "continue_final_message" in template_arguments(example, self._settings)
        return bool(is_continued) or any(message.get("tool_calls") for message in chat)

    def _refusal(self, cause: str) -> InputError:
        return InputError(
            f"The rows read from {self._path} are not those that the checkpoint was trained on: {cause}. "
            "To train on other data, give its model to a new run as --hf-checkpoint: `miles export` writes it."
        )

    def close(self) -> None:
        self._rows.close()


def _tokens_digest(prompt: Prompt) -> str:
    return hashlib.sha256(json.dumps(prompt.token_ids).encode()).hexdigest()
