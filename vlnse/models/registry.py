"""Architectures by name."""

import os
import pkgutil

from vlnse.base.errors import InputError, unknown_name
from vlnse.models.duet import Duet
from vlnse.models.duet_reverie import ReverieDuet
from vlnse.models.envdrop import EnvDrop
from vlnse.models.etpnav import Etpnav
from vlnse.models.hamt import Hamt
from vlnse.models.oscar import Oscar
from vlnse.models.past_action import PastAction
from vlnse.models.policy import Policy
from vlnse.models.prevalent import Prevalent

BUILT_IN: tuple[type[Policy], ...] = (Prevalent, PastAction, Oscar, EnvDrop, Hamt, Etpnav, ReverieDuet, Duet)


def architectures() -> dict[str, type[Policy]]:
    """Ours, and those that VLNSE_ARCHITECTURES lists as module:Class.

    Only the environment can name code to import. A snapshot from a stranger cannot.
    """
    classes = list(BUILT_IN)
    for place in os.environ.get("VLNSE_ARCHITECTURES", "").replace(",", " ").split():
        try:
            classes.append(pkgutil.resolve_name(place))
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"VLNSE_ARCHITECTURES names {place}, which cannot be imported: {error}"
            ) from None
    return {policy.arch: policy for policy in classes}


def architecture(name: str) -> type[Policy]:
    if name not in (known := architectures()):
        raise unknown_name("architecture", name, known)
    return known[name]
