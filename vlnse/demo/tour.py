"""One episode through the client, as a robot would drive it, with each member's vote."""

from vlnse.base.terminal import note
from vlnse.evaluation.remote import to_client
from vlnse.evaluation.walks import follow
from vlnse.world.episodes import Episode
from vlnse.world.features import ViewFeatures
from vlnse.world.simulator import Simulator
from vlnse.world.splits import Split
from vlnse_client import Client


def show_episode(address: str, split: Split, features: ViewFeatures, episode: Episode) -> None:
    world, graph = Simulator(split.graphs, features, [episode]), split.graphs[episode.scan]
    note(f'\n  "{episode.instruction}"')
    with Client(address) as client, client.episode(episode.instruction) as walk:
        served, going = client.describe(), True
        while going:
            here = world.walks[0][-1].viewpoint
            decision = walk.step(to_client(world.observe([0])[0], served))
            options = [*decision.options, "STOP"]
            votes = ", ".join(
                f"{member.name}: {options[scores.argmax()]}"
                for member, scores in zip(served.members, decision.member_scores, strict=True)
            )
            note(f"    at the {graph.viewpoints[here]:<10} -> {options[decision.choice]:<10}  ({votes})")
            going = follow(world, 0, decision)
    reached = graph.viewpoints[world.walks[0][-1].viewpoint] == episode.path[-1]
    note("    That is the goal.\n" if reached else f"    The goal was the {episode.path[-1]}.\n")
