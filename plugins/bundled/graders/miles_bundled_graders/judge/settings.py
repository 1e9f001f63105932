"""Where the judge is, and what it is asked."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from miles_bundled_graders.judge.rubrics import read_rubric
from miles_bundled_graders.servers import check_address
from miles_core import InputError, setting

FIELDS = {"temperature": 0, "max_tokens": 4096}


@dataclass(frozen=True)
class JudgeSettings:
    """The reward `judge`."""

    section: ClassVar[str] = "judge"
    url: str | None = setting(None, "The base URL of an OpenAI-compatible server, such as http://HOST:PORT/v1.")
    model: str | None = setting(None, "The server's name for the model that judges.")
    token_variable: str | None = setting(None, "The environment variable that holds the server's API key.")
    rubric: str | None = setting(
        None, "What earns which score. {label} stands for the row's label. A row's column `rubric` replaces it."
    )
    rubric_file: str | None = setting(None, "A text file that holds the rubric.", kind="input_path")
    max_score: int = setting(10, "The judge scores from 0 to this. The reward is the score divided by it.", minimum=1)
    request: Mapping[str, object] = setting({}, "Fields of each request, on top of temperature 0 and max_tokens 4096.")
    omit: tuple[str, ...] = setting((), "Fields to leave out, for a server that refuses them.", choices=tuple(FIELDS))
    without_images: bool = setting(False, "Write [image] for each image, for a judge that reads only text.")
    concurrency: int = setting(16, "Most requests at once.", minimum=1)
    log: str | None = setting(
        None,
        "A file to keep what the judge says. Unset: logs/judge.jsonl in the run folder.",
        kind="output_path",
    )

    def rubric_text(self) -> str | None:
        return self.rubric if self.rubric_file is None else read_rubric(self.rubric_file)

    def check(self) -> None:
        if self.url is None or not self.model:
            raise InputError("The reward judge needs --judge-url and --judge-model.")
        check_address(self.url, self.token_variable, "--judge")
        if self.rubric is not None and self.rubric_file is not None:
            raise InputError("Both --judge-rubric and --judge-rubric-file are set. Keep one.")
        if self.rubric and (os.path.isfile(self.rubric) or self.rubric.endswith((".md", ".txt"))):
            raise InputError(f"--judge-rubric takes the rubric's text. For {self.rubric}, use --judge-rubric-file.")
        for name in sorted({"model", "messages", "stream", "n"} & self.request.keys()):
            raise InputError(f"--judge-request cannot set {name}.")
        self.rubric_text()
