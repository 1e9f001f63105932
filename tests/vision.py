"""Small vision-language checkpoints with their processors, pictures, and what plain transformers makes of both."""

import io
import random
from functools import cache

import torch
import transformers
from families import VISION, load_family, make_family
from miles_bundled_vision import Images, image_mark
from PIL import Image

from miles_core import Prompt
from miles_core.testing.tiny import VOCAB_SIZE, make_tokenizer

_TOKENS = ["<image>", "<video>", "<soi>", "<eoi>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
PLACEHOLDER, VIDEO, _START, _END = range(VOCAB_SIZE, VOCAB_SIZE + 4)
_NAMES = {"image_token": "<image>", "video_token": "<video>", "boi_token": "<soi>", "eoi_token": "<eoi>"}
_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def without_video(kind):
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])})


def make_vision_model(folder, name, **changes):
    """Write a family of `families.VISION` with a processor and a chat template that take images."""
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(_TOKENS, special_tokens=True)
    tokenizer.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=_NAMES)
    if name == "gemma3_vl":
        ids = {"image_token_index": PLACEHOLDER, "boi_token_index": _START, "eoi_token_index": _END}
        # More tokens than its window.
        ids |= {"mm_tokens_per_image": 25, "vision_config": VISION[name][1]["vision_config"] | {"image_size": 70}}
        images = transformers.Gemma3ImageProcessorPil(size={"height": 70, "width": 70})
        processor, written = transformers.Gemma3Processor(images, tokenizer, image_seq_length=25), "<soi>"
    elif name == "smolvlm":
        ids = {"image_token_id": PLACEHOLDER}
        images = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 64}, max_image_size={"longest_edge": 32})
        processor, written = transformers.Idefics3Processor(images, tokenizer, image_seq_len=4), "<image>"
    else:
        ids = {"image_token_id": PLACEHOLDER, "video_token_id": VIDEO}
        ids |= {"vision_start_token_id": _START, "vision_end_token_id": _END}
        size = {"shortest_edge": 32**2, "longest_edge": 256**2}
        images = transformers.Qwen2VLImageProcessorPil(patch_size=16, size=size)
        processor, written = without_video(transformers.Qwen3VLProcessor)(images, tokenizer), "<soi><image><eoi>"
    make_family(folder, name, **ids | changes)
    processor.chat_template = processor.tokenizer.chat_template = _TEMPLATE.replace("IMAGE", written)
    processor.save_pretrained(folder)
    return folder


def picture(seed, size=(96, 64)):
    return Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))


def as_file(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


@cache
def plain_processor(folder):
    kind = transformers.PROCESSOR_MAPPING[type(transformers.AutoConfig.from_pretrained(folder))]
    return (without_video(kind) if "Qwen" in kind.__name__ else kind).from_pretrained(folder)


class PlainVision:
    """The model and its processor as transformers runs them, with none of our code."""

    def __init__(self, folder):
        self.model, self.processor = load_family(folder), plain_processor(folder)

    def logprobs(self, prompt, response, images, temperature=1.0):
        """The placeholders are ruled out."""
        ids, inputs, config = torch.tensor([[*prompt, *response]]), {}, self.model.config
        if images:
            text = self.processor.image_token * len(images)
            inputs = dict(self.processor(text=[text], images=[images], return_tensors="pt"))
            kinds = {name: (ids == config.image_token_id).long() for name in inputs if name.endswith("type_ids")}
            inputs = {name: own for name, own in inputs.items() if name not in ("input_ids", "attention_mask")} | kinds
        logits = self.model(input_ids=ids, **inputs, use_cache=False).logits[0, len(prompt) - 1 : -1]
        ruled_out = [config.image_token_id, getattr(config, "video_token_id", config.image_token_id)]
        logits = logits.index_fill(1, torch.tensor(ruled_out), -torch.inf)
        return (logits / temperature).log_softmax(-1)[range(len(response)), list(response)]


def tokenized(context, images, text="Look at ", is_start=True):
    marks = " and ".join(image_mark(Images(context).store(own)) for own in images)
    return context.renderer.tokenize(f"{text}{marks}, and say.", is_start=is_start)


class PicturedRows:
    """This source goes round its rows, each of which is a list of pictures."""

    def __init__(self, rows, settings, context):
        self.rows, self.context, self.drawn = rows, context, 0

    def draw(self):
        row, self.drawn = self.drawn % len(self.rows), self.drawn + 1
        tokens = tokenized(self.context, self.rows[row])
        return Prompt(row, "", tokens.token_ids, None, attachments=tokens.attachments)

    def state_dict(self):
        return {"drawn": self.drawn}

    def load_state_dict(self, state):
        self.drawn = state["drawn"]
