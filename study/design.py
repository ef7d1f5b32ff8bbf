"""What the study trains and searches. Every choice is made on half a of val_unseen's buildings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from study.jobs import Job
from vlnse.base.files import write_json
from vlnse.data.r4r import join_paths
from vlnse.members.ensemble_file import EnsembleFile, MemberEntry, write_ensemble_file
from vlnse.members.snapshot import snapshots_of
from vlnse.training.config import chosen_settings, resolve_config
from vlnse.world.layout import annotation_files
from vlnse.world.splits import load_split

SEEDS = ("prevalent-0", "prevalent-1", "prevalent-2")
RUNS = {
    SEEDS[0]: "--arch prevalent",
    "past-action": "--arch past-action --seed 3",
    SEEDS[1]: "--arch prevalent --seed 1",
    SEEDS[2]: "--arch prevalent --seed 2",
    "cyclic": "--arch prevalent --snapshots cyclic --set periods=5",
    "restart": "--arch prevalent --snapshots restart --set periods=5",
    "oscar": "--arch oscar",
    "envdrop": "--arch envdrop",
}
AVERAGED = (*SEEDS, "cyclic")
LAST = 4  # snapshots that vote without a search: as many as a search may choose
MIXED = (SEEDS[0], "past-action")
# Imitation alone: the other losses pull straight at the goal, which is not the way that R4R describes.
R4R_LOSSES = "--set a2c_weight=0 --set correction_weight=0"
R4R_EPISODES = 1200  # of val_unseen's 45,000, which would take longer to validate on than to train


@dataclass(frozen=True)
class Study:
    data: Path
    features: Path
    out: Path
    preset: str
    assignments: Sequence[str]

    @property
    def inputs(self) -> list[object]:
        return ["--data", self.data, "--features", self.features]

    @property
    def logs(self) -> Path:
        return self.out / "logs"

    @property
    def r4r_split(self) -> Path:
        return self.out / "R4R_val_unseen_sample.json"

    def run(self, name: str) -> Path:
        return self.out / "runs" / name

    def ensemble(self, name: str) -> Path:
        return self.out / "ensembles" / f"{name}.json"

    def jobs(self) -> list[Job]:
        settings = chosen_settings(None, self.assignments, arch="prevalent", preset=self.preset)
        half = max(1, resolve_config(settings).iterations // 2)
        runs = {name: [*flags.split(), "--val-split", "val_unseen:a"] for name, flags in RUNS.items()}
        if "FGR2R_train" not in annotation_files(self.data):
            runs["past-action"] += ["--sub-instructions", "clauses"]
        r4r = ["--train-split", self.out / "R4R_train.json", "--val-split", f"{self.r4r_split}:a"]
        return [
            *(self._train(name, *runs[name]) for name in MIXED),
            self._search("mixed", MIXED),
            Job(
                "distill",
                [
                    *("vlnse", "distill", "--ensemble", self.ensemble("mixed"), *self.inputs),
                    *("--out", self.run("student"), "--iterations", half),
                ],
                ["search-mixed"],
            ),
            Job("r4r", ["vlnse", "data", "r4r", "--data", self.data, "--split", "train", "--out", self.out]),
            self._train("r4r", "--arch", "prevalent", *r4r, *R4R_LOSSES.split())._replace(needs=["r4r"]),
            *(self._train(name, *flags) for name, flags in runs.items() if name not in MIXED),
            self._search("r4r", ["r4r"], "--size", 3, split=self.r4r_split),
            *(self._search(name, [name]) for name in RUNS),
            self._search("exhaustive", MIXED, "--exhaustive"),
            self._search("as-the-paper", SEEDS[:1], holdout=False),
            Job("export", ["vlnse-export", "--ensemble", self.ensemble("mixed")], ["search-mixed"]),
        ]

    def last_snapshots(self, name: str) -> list[Path]:
        return snapshots_of(self.run(name))[-LAST:]

    def average(self, name: str) -> Job:
        """Of a finished run's last snapshots, since a search may choose only one."""
        file = self.ensemble(f"last-{name}")
        write_ensemble_file(
            file, EnsembleFile(members=[MemberEntry(path=str(p)) for p in self.last_snapshots(name)])
        )
        return Job(f"average-{name}", ["vlnse", "average", "--ensemble", file])

    def write_r4r_sample(self) -> None:
        """Evenly spaced paths, with one instruction each."""
        entries = join_paths(load_split(self.data, "val_unseen"))
        sample = [
            entry | {"instructions": [entry["instructions"][place % len(entry["instructions"])]]}
            for place, entry in enumerate(entries[:: max(1, len(entries) // R4R_EPISODES)])
        ]
        write_json(self.r4r_split, sample, indent=None)

    def _train(self, name: str, *flags: object) -> Job:
        settings = [part for assignment in self.assignments for part in ("--set", assignment)]
        start = ["vlnse", "train", *self.inputs, "--preset", self.preset, "--out", self.run(name)]
        return Job(f"train-{name}", [*start, *settings, *flags])

    def _search(
        self,
        name: str,
        runs: Sequence[str],
        *flags: object,
        split: object = "val_unseen",
        holdout: bool = True,
    ) -> Job:
        start = [
            "vlnse",
            "search",
            *map(self.run, runs),
            *self.inputs,
            "--out",
            self.ensemble(name),
            "--json",
        ]
        command = [*start, "--split", split, *["--holdout"] * holdout, *flags]
        return Job(f"search-{name}", command, [f"train-{run}" for run in runs])
