"""Within one building only routes can be held out. A route is known by its two ends, either way round."""

from collections.abc import Iterable

from vlnse.base.files import key_of
from vlnse.world.episodes import Episode


def route_key(start: str, goal: str) -> str:
    """Hexadecimal, and as good as random."""
    return key_of(sorted([start, goal]))[:10]


def route_of(episode: Episode) -> str:
    return route_key(episode.path[0], episode.path[-1])


def routes_of(episodes: Iterable[Episode]) -> set[str]:
    return set(map(route_of, episodes))
