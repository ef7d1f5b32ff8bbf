"""Architectures by name."""

import os
import pkgutil

from vlnse.base.errors import InputError, unknown_name
from vlnse.models.envdrop import EnvDrop
from vlnse.models.oscar import Oscar
from vlnse.models.past_action import PastAction
from vlnse.models.policy import Policy
from vlnse.models.prevalent import Prevalent


def architecture(name: str) -> type[Policy]:
    """One of ours, or one that VLNSE_ARCHITECTURES lists as module:Class.

    Only the environment can name code to import. A snapshot from a stranger cannot.
    """
    classes: list[type[Policy]] = [Prevalent, PastAction, Oscar, EnvDrop]
    for place in os.environ.get("VLNSE_ARCHITECTURES", "").replace(",", " ").split():
        try:
            classes.append(pkgutil.resolve_name(place))
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"VLNSE_ARCHITECTURES names {place}, which cannot be imported: {error}"
            ) from None
    known = {policy.arch: policy for policy in classes}
    if name not in known:
        raise unknown_name("architecture", name, known)
    return known[name]
