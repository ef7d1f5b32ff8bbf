"""Views with a photo's statistics: shapes of all sizes that hide one another. They stand in for real ones."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from vlnse.pictures.projection import HEIGHT, WIDTH


def made_up_views(count: int, seed: int) -> list[Image.Image]:
    random, views = np.random.default_rng(seed), []
    for number in range(count):
        view, vividness = Image.new("RGB", (WIDTH, HEIGHT), "gray"), random.uniform(5, 45)
        pen, shapes = ImageDraw.Draw(view), (6, 40, 400)[number % 3]  # from a bare wall to clutter
        for size in np.sort(24 / random.uniform(0.005, 1, shapes) ** 0.7)[::-1]:
            middle, half = random.uniform(0, (WIDTH, HEIGHT)), size * random.uniform(0.3, 3, 2)
            colour = (random.uniform(20, 245) + random.normal(0, vividness, 3)).clip(0, 255).astype(int)
            draw = pen.rectangle if random.random() < 0.6 else pen.ellipse
            draw([*(middle - half), *(middle + half)], tuple(colour.tolist()))
        views.append(view.filter(ImageFilter.GaussianBlur(random.uniform(0.3, 2))))
    return views
