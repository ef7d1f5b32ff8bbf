"""Reading the YAML files that people edit."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator

from vlnse.base.errors import InputError
from vlnse.base.files import read_text


def _x_and_y(value: Any) -> tuple[float, float]:
    """ROS users keep a yaw with a position, which is of no use here."""
    with suppress(LookupError, TypeError, ValueError):
        if isinstance(value, dict) or (isinstance(value, list | tuple) and len(value) <= 3):
            x, y = map(float, (value["x"], value["y"]) if isinstance(value, dict) else value[:2])
            if math.hypot(x, y) < 1e9:
                return x, y
    raise ValueError("give [x, y] or [x, y, yaw], as numbers in metres, such as [3.5, -1.0]")


Position = Annotated[tuple[float, float], BeforeValidator(_x_and_y)]


class _Loader(yaml.BaseLoader):
    """Leaves every value as text, so that a room called 101 or "no" keeps its name."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            if key.value in keys[:number]:  # the last would silently win
                raise yaml.MarkedYAMLError(problem=f"{key.value} is there twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(read_text(path), _Loader)
    except yaml.YAMLError as error:
        fault = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise InputError(f"{path} is not valid YAML: {fault}") from None
