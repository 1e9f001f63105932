"""Draws the example's pictures and writes its rows. Its output is in the repository, so it need not be run."""

import itertools
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

HERE = Path(__file__).parent
COLOURS = ("red", "green", "blue", "yellow")
CORNERS = {"top left": (0, 0), "top right": (64, 0), "bottom left": (0, 64), "bottom right": (64, 64)}


def draw(colours: tuple[str, ...], chance: random.Random) -> str:
    picture = Image.new("RGB", (128, 128), "white")
    for (left, top), colour in zip(CORNERS.values(), colours, strict=False):
        size = chance.randint(32, 48)
        x, y = (edge + chance.randint(4, 60 - size) for edge in (left, top))
        ImageDraw.Draw(picture).ellipse((x, y, x + size, y + size), colour)
    picture.save(HERE / (name := f"pictures/{'-'.join(colours) or 'blank'}.png"), optimize=True)
    return name


def write(name: str, pictures: list[tuple[str, tuple[str, ...]]]) -> None:
    rows = (
        {"image": file, "prompt": f"Is the {corner} circle red, green, blue or yellow?", "label": colour}
        for file, colours in pictures
        for corner, colour in zip(CORNERS, colours, strict=True)
    )
    (HERE / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    (HERE / "pictures").mkdir(exist_ok=True)
    chance = random.Random(0)
    # The four rotations of an order put each colour in each corner once, so a guess is right one time in four.
    orders = [(COLOURS[0], *others) for others in itertools.permutations(COLOURS[1:])]
    chance.shuffle(orders)
    layouts = [order[turn:] + order[:turn] for order in orders for turn in range(4)]
    pictures, blank = [(draw(colours, chance), colours) for colours in layouts], draw((), chance)
    write("train", pictures[:12])
    write("held_out", pictures[12:])
    write("blank", [(blank, colours) for _, colours in pictures[12:]])


if __name__ == "__main__":
    main()
