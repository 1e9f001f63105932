import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest
from runs import as_words, write_rows

ESCAPES = "\x1b]0;title\x07[bold]{x}"


def test_piped_output_is_plain_lines_even_if_the_data_holds_escapes(miles, settings, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": ESCAPES}])
    result = miles("train", *as_words(settings), "--eval-prompt-data", "odd", "rows.jsonl")
    assert [line.split()[1] for line in result.out.splitlines() if line.startswith("step ")] == ["1/2", "2/2"]
    assert "eval/odd at step 2" in result.out
    assert r"\x1b]0;title\x07[bold]{x}" in result.out
    assert not set(result.out + result.err) & set("\x1b\x07\r")


def test_an_error_spells_escapes_out(miles, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{ESCAPES: 1}])
    assert r"\x1b]0;title\x07[bold]{x}" in miles("data", "rows.jsonl").err


@pytest.mark.integration
def test_a_terminal_gets_a_live_bar_and_its_cursor_back(settings, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [{"prompt": ESCAPES}])
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "miles_core",
        "train",
        *as_words(settings),
        "--eval-prompt-data",
        "odd",
        "rows.jsonl",
    ]
    screen = b""
    with subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with suppress(OSError):
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert b"step 2/2" in screen
    assert rb"\x07[bold]{x}" in screen
    assert b"\x1b]0;" not in screen
    assert 0 <= screen.rfind(b"\x1b[?25l") < screen.rfind(b"\x1b[?25h")


def test_a_config_is_printed_as_utf_8_in_any_locale(tmp_path):
    (tmp_path / "run.yaml").write_text("data: {path: p, input_key: Jos\u00e9}\nreward: {type: gsm8k}", "utf-8")
    words = ["train", "run.yaml", "--hf-checkpoint", "m", "--num-rollout", "1", "--dry-run"]
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "Jos\u00e9" in subprocess.check_output([sys.executable, "-m", "miles_core", *words], env=ascii_only).decode()
