"""Walk a split through a server as a fleet of robots would: name each episode, and note how it turned out.

python judged_walks.py localhost:50051 data features.tsv val_unseen > outcomes.csv
"""

import csv
import sys
from pathlib import Path

from vlnse.evaluation.remote import to_client
from vlnse.world.features import open_features
from vlnse.world.metrics import score_walk
from vlnse.world.simulator import Simulator
from vlnse.world.splits import load_split
from vlnse_client import Client

address, data, features, split_name = sys.argv[1:]
split = load_split(Path(data), split_name)
world = Simulator(split.graphs, open_features(Path(features)), split.episodes)
outcomes = csv.writer(sys.stdout)
outcomes.writerow(["id", "success"])

with Client(address) as client:
    served = client.describe()
    for row, task in enumerate(split.episodes):
        with client.episode(task.instruction, truncate=True, episode_id=task.id) as episode:
            while True:
                decision = episode.step(to_client(world.observe([row])[0], served))
                world.move(row, decision.path)
                if decision.stop:
                    break
        walk = [pose.viewpoint for pose in world.walks[row]]
        outcomes.writerow([episode.id, int(score_walk(world.graphs[row], task, walk).sr)])
