"""A small building whose distances can be worked out by hand, and files that describe it.

e is 5 m up a stair from d; "island" has no edge; "hidden" is not included

d ---4--- c            y
|         |            |
2         2            +-- x
|         |
a ---4--- b ---6--- f
"""

import base64
import json
import zlib

import numpy as np

POSITIONS = {
    "hidden": (2, 1, 0),
    "a": (0, 0, 0),
    "b": (4, 0, 0),
    "c": (4, 2, 0),
    "d": (0, 2, 0),
    "e": (0, 6, 3),
    "f": (10, 0, 0),
    "island": (50, 50, 0),
}
EDGES = {frozenset(edge) for edge in ["ab", "bc", "cd", "da", "de", "bf", ("a", "hidden"), ("c", "hidden")]}
VIEWPOINTS = list(POSITIONS)[1:]


def save(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")
    return path


def nodes():
    return [
        {
            "image_id": name,
            "pose": [1, 0, 0, x, 0, 1, 0, y, 0, 0, 1, z, 0, 0, 0, 1],
            "included": name != "hidden",
            "unobstructed": [frozenset((name, other)) in EDGES for other in POSITIONS],
        }
        for name, (x, y, z) in POSITIONS.items()
    ]


def entry(path_id, path, instructions=("Go.",), **more):
    fields = {"path_id": path_id, "scan": "house", "path": list(path), "heading": 1.5}
    return {**fields, "instructions": list(instructions), **more}


def entries():
    return [entry(1, "abf", ["Pass the café.", "Go east."]), entry(2, "ade", ["Climb the stair."])]


def write_data(folder):
    save(folder / "connectivity" / "house_connectivity.json", nodes())
    save(folder / "R2R_val.json", entries())
    return folder


def panoramas(width=8, encoder="one"):
    """Non-negative, like pooled activations, and different for each encoder."""
    random = np.random.default_rng(zlib.crc32(encoder.encode()))
    return [("house", name, random.exponential(size=(36, width)).astype(np.float32)) for name in VIEWPOINTS]


def tsv_lines(rows):
    return [
        f"{scan}\t{viewpoint}\t640\t480\t60\t{base64.b64encode(views.tobytes()).decode()}"
        for scan, viewpoint, views in rows
    ]
