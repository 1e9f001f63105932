"""The task: to draw a square of the prompt's colour in the prompt's corner, on 8 x 8 pixels."""

import numpy

COLOURS, CORNERS = ("red", "green", "blue"), ("top left", "top right", "bottom left", "bottom right")
PROMPTS = [f"{colour} {corner}" for colour in COLOURS for corner in CORNERS]
PICTURES = numpy.zeros((len(PROMPTS), 8, 8, 3), numpy.float32)
for index in range(len(PROMPTS)):
    PICTURES[index, index % 4 // 2 * 4 :, index % 2 * 4 :][:4, :4, index // 4] = 255


def as_prompted(generated_image, prompt):
    """Give 1 if, of the 12 possible pictures, the prompt's is the nearest."""
    distances = ((PICTURES - numpy.asarray(generated_image)) ** 2).sum((1, 2, 3))
    return float(PROMPTS[distances.argmin()] == prompt)
