"""Reading the YAML files that people edit."""

from pathlib import Path
from typing import Any

import yaml

from vlnse.base.errors import InputError
from vlnse.base.files import read_text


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
