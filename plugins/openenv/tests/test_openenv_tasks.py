"""What terminal tasks need no sandbox for: reading their folders, and finding the command in a reply."""

import pytest
from miles_plugin_openenv.actions import _command_in
from miles_plugin_openenv.terminal.tasks import load_tasks
from playing import write_task

from miles_core import InputError


@pytest.mark.parametrize(
    ("reply", "command"),
    [
        (" ls -l\n", "ls -l"),
        ("First:\n```bash\ncd /a\nls\n```\nThen:\n```\nrm x\n```", "cd /a\nls"),
        ("Run ```ls``` now", "ls"),
        ("Run this: ```bash\nls\n```", "ls"),
        ("```sh\nls```", "ls"),
        ("```sh\nls", "ls"),
        ("```\necho TASK_COMPLETE\n```", "echo TASK_COMPLETE"),
        ("All good. TASK_COMPLETE", None),
        ("```\nTASK_COMPLETE\n```", None),
        ("", None),
    ],
)
def test_the_command_in_a_reply(reply, command):
    assert _command_in(reply) == (command and {"action_type": "exec", "command": command})


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"instruction.md": None}, "Cannot read .*instruction.md"),
        ({"instruction.md": " \n"}, "is empty"),
        ({"instruction.md": "Do it.".encode("utf-16")}, "not UTF-8"),
        ({"tests/test.sh": "true\r\n"}, "Unix line ends"),
        ({"solution": "\ufefftrue"}, "byte-order mark"),
        ({"toml": "[agent"}, "not valid TOML"),
        ({"toml": "[agent]\ntimeout_sec = '9'"}, r"\[agent\] timeout_sec must be a positive number"),
        ({"dockerfile": "COPY . .", "environment/.dockerignore": "answer"}, "is not followed"),
        ({"dockerfile": ""}, "Dockerfile is empty"),
        ({"environment/data": "x"}, "no Dockerfile"),
        ({"dockerfile": "FROM a\nCOPY missing /app/"}, "line 2: there is no missing"),
        ({"dockerfile": "COPY ../tests /app/"}, "there is no ../tests"),
        ({"dockerfile": "COPY Dockerfile /usr/bin/"}, "/usr cannot be written"),
        ({"dockerfile": "COPY Dockerfile /file"}, "Copy into a folder"),
        ({"dockerfile": "FROM a\nFROM b"}, "need Docker"),
        ({"dockerfile": "RUN cat > x <<END\nRUN\nEND"}, "need Docker"),
        ({"dockerfile": "ENTRYPOINT serve"}, "not 'ENTRYPOINT'"),
    ],
)
def test_a_bad_task_folder_is_refused_with_its_cause(tmp_path, files, message):
    write_task(tmp_path / "task", **files)
    with pytest.raises(InputError, match=message):
        load_tasks(tmp_path)


def test_text_as_windows_saves_it(tmp_path):
    files = {"instruction.md": "\ufeffOne.\r\nTwo.\r\n", "toml": "\ufeff[agent]\r\ntimeout_sec = 7\r\n"}
    folder = write_task(tmp_path / "task", dockerfile="\ufeffFROM a\r\nworkdir /srv\r\n", **files)
    (task,) = load_tasks(tmp_path).values()
    assert (task.instruction, task.agent_seconds, task.setup.folder) == ("One.\nTwo.", 7, "/srv")
    with pytest.raises(InputError, match="give the folder above it"):
        load_tasks(folder)
