"""Real runs of the tiny model, which the tests of the page share."""

import json
import shutil

from reports import add_blob, add_images, image_file
from runs import Run, plugin, read_rows, small_run, write_rows
from vision import make_vision_model

import miles_core
from miles_core import Generation
from miles_core.testing.tiny import EOS, byte_ids

RED, GREEN, BLUE = (200, 30, 30), (30, 160, 60), (30, 60, 200)
LOST = "f" * 64


def double(n: int):
    """Double it.

    Args:
        n: A number.
    """
    return 2 * n


class Calling:
    """This engine calls `double` rightly, then wrongly, and then answers."""

    async def generate(self, request):
        results = bytes(token - 4 for token in request.token_ids if 4 <= token < 260).count(b"[tool]")
        call = json.dumps({"name": "double", "arguments": {"m" if results else "n": 21}})
        tokens = [*byte_ids("It is 42." if results == 2 else f"<tool_call>{call}</tool_call>"), EOS]
        return Generation(tokens, [-1.0] * len(tokens), "stop")

    async def load_weights(self, tensors):
        return list(tensors)

    async def start(self): ...
    async def pause(self): ...
    async def resume(self, version): ...


class RealRuns:
    def __init__(self, folder, model, prompts):
        def train(name, changes, *plugins):
            settings = small_run(model, prompts) | {"run.save": folder / name} | changes
            return Run(miles_core.train(settings=settings, plugins=plugins).folder)

        evaluated = {"eval_sets.paths": {"sums": str(prompts)}}
        cut_off = evaluated | {"rollout.batch_size": 6, "rollout.n_samples": 8, "rollout.max_response_len": 2}
        cut_off["rollout.stop_token_ids"] = []
        train("resumed", cut_off | {"train.steps": 6, "run.save_interval": 3})
        # As after a kill, the logs are ahead of the checkpoint.
        for lost in ("checkpoints/step-000006", "hf"):
            shutil.rmtree(folder / "resumed" / lost)
        self.resumed = train("resumed", cut_off | {"train.steps": 9, "run.load": folder / "resumed"})

        tools = {"tools.functions": [double], "rollout.max_response_len": 300, "debug.rollout_only": True}
        self.chat = train("chat", tools | evaluated | {"train.steps": 1}, plugin("engine", Calling()))

        said = {"Twice 1?": "user", "It is 2.": "assistant", "Twice 21?": "user"}
        chat = [{"role": role, "content": text} for text, role in said.items()]
        path = write_rows(folder / "worked.jsonl", [{"messages": chat}])
        worked = {"data.path": path, "eval_sets.paths": {"own": str(path)}, "rollout.batch_size": 1, "train.steps": 1}
        self.worked = train("worked", tools | worked, plugin("engine", Calling()))

        # Step 2 trains on the first weights' tokens whatever the timing, as nothing is published before it.
        overlapped = {"train.steps": 6, "weights.interval": 2, "engine.own_process": False}
        self.asynchronous = train("asynchronous", overlapped, "fully_async")

        self.images = Run(shutil.copytree(self.chat.folder, folder / "images"))
        _attach_images(self.images.folder)

        for name, colour in (("red", RED), ("green", GREEN)):
            (folder / f"{name}.png").write_bytes(image_file(colour))
        rows = [{"prompt": [{"role": "user", "content": "Which?"}], "images": ["red.png", "green.png"]}]
        seeing = {"model.path": make_vision_model(folder / "smolvlm", "smolvlm"), "rollout.batch_size": 1}
        seeing |= {
            "data.path": (path := write_rows(folder / "rows.jsonl", rows)),
            "eval_sets.paths": {"own": str(path)},
        }
        self.vision = train("vision", seeing | {"train.steps": 1})


def _attach_images(folder):
    """The prompt's "What is" becomes two tiles of a red image, and the tool's 42 a green one."""
    red, green = add_blob(folder, image_file(RED, (900, 600), "JPEG")), add_blob(folder, image_file(GREEN))

    def show(row):
        row["messages"][0]["content"] = [{"type": "image", "digest": red}, {"type": "text", "text": "How much?"}]
        row["messages"][2]["content"] = [{"type": "image", "digest": digest} for digest in (green, LOST)]
        return row

    def attach(row):
        spelt = "".join(map(chr, row["prompt_ids"] + row["response_ids"]))
        what, result = (spelt.index("".join(map(chr, byte_ids(text)))) for text in ("What is", "42"))
        spans = [(red, what, what + 4), (red, what + 4, what + 7), (green, result, result + 2)]
        attachments = [{"kind": "image", "digest": own, "start": start, "stop": stop} for own, start, stop in spans]
        return show(row) | {"attachments": attachments}

    samples = folder / "samples" / "step-000001.jsonl"
    write_rows(samples, map(attach, read_rows(samples)))
    for file in folder.glob("evals/*"):
        plain = ({key: own for key, own in row.items() if key != "messages"} for row in read_rows(file))
        write_rows(file, [row | {"prompt": f"Before<|image:{red}|>after"} for row in plain])
    for step, colour in enumerate((BLUE, RED)):
        add_images(folder, step, [("a cube", colour, step / 2, "drawings")])
