import yaml
from PIL import Image

SETTINGS = {
    "resolution": 0.05,
    "origin": [0, 0, 0],
    "negate": 0,
    "occupied_thresh": 0.65,
    "free_thresh": 0.196,
}


def write_map(folder, pixels, image="lab.pgm", **settings):
    Image.fromarray(pixels).save(folder / image)
    (path := (folder / image).with_suffix(".yaml")).write_text(
        yaml.dump(SETTINGS | {"image": image} | settings)
    )
    return path
