"""Made-up pairs: the same shapes, with unrelated brightness in each picture."""

import numpy as np
from PIL import Image, ImageDraw

from pyfuse.alignment.transform import project, resizing, shift, turning

IR_SIZE, VI_SIZE = (160, 120), (320, 240)
TRUTH = shift(20, -12) @ turning(VI_SIZE, 3, 0.8) @ resizing(IR_SIZE, VI_SIZE)


def scene(seed, matrix=TRUTH, ir_size=IR_SIZE, shapes=150):
    random = np.random.default_rng(seed)
    triangles = random.uniform(-0.5, 1.5, (shapes, 1, 2)) * VI_SIZE + random.normal(0, 35, (shapes, 3, 2))

    def picture(from_visible, size):
        large = (4 * size[0], 4 * size[1])
        canvas = Image.new("L", large, 128)
        for triangle in triangles:
            outline = project(resizing(size, large) @ from_visible, triangle) + 0.5
            ImageDraw.Draw(canvas).polygon(outline.ravel().tolist(), fill=int(random.integers(30, 226)))
        return np.float32(np.asarray(canvas.reduce(4)) / 255 + random.normal(0, 0.01, size[::-1])).clip(0, 1)

    return picture(np.linalg.inv(matrix), ir_size), picture(np.eye(3), VI_SIZE)
