"""What the study trains and searches. Every choice is made on half a of val_unseen's buildings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from study.jobs import Job
from vlnse.base.files import write_json
from vlnse.data.r4r import join_paths
from vlnse.members.snapshot import snapshot_path
from vlnse.training.config import TrainConfig, chosen_settings, resolve_config
from vlnse.world.splits import load_split

ARCHS = ("prevalent", "duet")
FRESH_SEEDS = (51, 52, 53)  # nothing was tuned on these

# The runs of --recipes, whose ensembles the paper's rule chooses.
SEEDS = ("prevalent-0", "prevalent-1", "prevalent-2")
CONTROL = "decaying-rate"
RUNS = {
    SEEDS[0]: "--arch prevalent --seed 0",
    "duet": "--arch duet",
    SEEDS[1]: "--arch prevalent --seed 1",
    SEEDS[2]: "--arch prevalent --seed 2",
    CONTROL: "--arch prevalent --seed 0 --set final_rate=0.1",
}
# Each repeats a run with a batch of the speaker's paths after every real one, and so is twice as long.
BACK_TRANSLATED = {
    "prevalent-back-translated": (SEEDS[0], "prevalent"),
    "duet-back-translated": ("duet", "duet"),
}
NOT_CALIBRATED = "no better than chance|nothing tells failure from success"
PLANNERS = {"planned": [], "planned without the speaker": ["--no-speaker"]}
AUGMENTED_PATHS = 100_000
R4R_EPISODES = 1200  # of val_unseen's 45,000, which would take longer to validate on than to train


@dataclass(frozen=True)
class Study:
    data: Path
    features: Path
    out: Path
    preset: str
    assignments: Sequence[str]
    seeds: Sequence[int]

    @property
    def inputs(self) -> list[object]:
        return ["--data", self.data, "--features", self.features]

    @property
    def logs(self) -> Path:
        return self.out / "logs"

    @property
    def r4r_split(self) -> Path:
        return self.out / "R4R_val_unseen_sample.json"

    @property
    def _student_iterations(self) -> int:
        return max(1, self._config("prevalent").iterations // 4)

    def run(self, name: str) -> Path:
        return self.out / "runs" / name

    def ensemble(self, name: str) -> Path:
        return self.out / "ensembles" / f"{name}.json"

    def average(self, name: str) -> Path:
        return self.out / "ensembles" / f"{name}.average.safetensors"

    def per_episode(self, name: str) -> Path:
        return self.out / "ensembles" / f"{name}.held-out.jsonl"

    def plans(self, name: str, planner: str) -> Path:
        return self.per_episode(f"{name}-{planner.replace(' ', '-')}")

    def runs_of(self, arch: str) -> list[str]:
        return [f"{arch}-{seed}" for seed in self.seeds]

    def last_four(self, name: str, arch: str) -> list[Path]:
        periods = range(1, self._config(arch).periods + 1)
        return [snapshot_path(self.run(name), period) for period in periods[-4:]]

    def choice_jobs(self) -> list[Job]:
        """It also writes the lists of each run's last four snapshots, which these jobs read."""
        trainings, jobs = [], []
        for arch in ARCHS:
            for seed, name in zip(self.seeds, self.runs_of(arch), strict=True):
                listed = self.ensemble(f"{name}-last")
                write_json(listed, {"members": list(map(str, self.last_four(name, arch)))})
                trainings.append(self._train(name, "--arch", arch, "--seed", seed))
                jobs += [
                    self._search(name, [name]),
                    self._search(f"{name}-paper", [name], "--rule", "paper"),
                    Job(
                        f"average-{name}-last", ["vlnse", "average", "--ensemble", listed], [f"train-{name}"]
                    ),
                ]
            if len(self.seeds) > 1:
                jobs.append(self._search(f"{arch}-all", self.runs_of(arch)))
        return trainings + jobs

    def speaker_job(self) -> Job:
        out = self.run("speaker")
        return Job("speaker", ["vlnse", "speaker", *self.inputs, "--preset", self.preset, "--out", out])

    def plan_jobs(self) -> list[Job]:
        """Each run's average plans with the speaker. It also writes the files that name the two."""
        jobs = []
        for name in (name for arch in ARCHS for name in self.runs_of(arch)):
            if not (file := self.ensemble(f"{name}-plan")).exists():  # one that exists may hold its fit
                members = [str(self.average(f"{name}-last"))]
                write_json(file, {"members": members, "speaker": str(self.run("speaker"))})
            given = "--plan", "--ensemble", file, *self.inputs, "--split"
            fit = Job(
                f"calibrate-{name}-plan",
                ["vlnse", "calibrate", *given, "val_unseen:a"],
                [f"average-{name}-last", "speaker"],
                finding=NOT_CALIBRATED,
            )
            jobs.append(fit)
            for planner, flags in PLANNERS.items():
                lines = self.plans(name, planner)
                judge = ["vlnse", "eval", *given, "val_unseen:b", "--per-episode", lines, *flags]
                jobs.append(Job(lines.stem, judge, [fit.name]))
        return jobs

    def recipe_jobs(self) -> list[Job]:
        jobs = [self._train(name, *flags.split()) for name, flags in RUNS.items()]
        jobs += [*self._back_translation(), *self._r4r()]
        for name in (*RUNS, *BACK_TRANSLATED):
            average = ["vlnse", "average", "--ensemble", self.ensemble(name)]
            jobs += [
                self._search(name, [name], "--rule", "paper"),
                Job(f"average-{name}", average, [f"search-{name}"]),
            ]
        for name in SEEDS:
            given = ["--ensemble", self.ensemble(name), *self.inputs, "--split"]
            judge = ["vlnse", "eval", *given, "val_unseen:b", "--per-episode", self.per_episode(name)]
            student = "--out", self.run(f"{name}-student"), "--iterations", self._student_iterations
            jobs += [
                Job(f"distill-{name}", ["vlnse", "distill", *given[:-1], *student], [f"calibrate-{name}"]),
                Job(
                    f"calibrate-{name}",
                    ["vlnse", "calibrate", *given, "val_unseen:a", "--split", "val_seen"],
                    [f"average-{name}"],
                    finding=NOT_CALIBRATED,
                ),
                Job(f"confidence-{name}", judge, [f"calibrate-{name}"]),
            ]
        export = ["vlnse-export", "--ensemble", self.ensemble(SEEDS[0])]
        return [*jobs, Job("export", export, [f"calibrate-{SEEDS[0]}"])]

    def write_r4r_sample(self) -> None:
        """Evenly spaced paths, with one instruction each."""
        entries = join_paths(load_split(self.data, "val_unseen"))
        sample = [
            entry | {"instructions": [entry["instructions"][place % len(entry["instructions"])]]}
            for place, entry in enumerate(entries[:: max(1, len(entries) // R4R_EPISODES)])
        ]
        write_json(self.r4r_split, sample, indent=None)

    def _back_translation(self) -> list[Job]:
        speaker, paths = self.run("speaker"), self.out / "R2R_augmented.json"
        write = ["vlnse", "augment", *self.inputs, "--speaker", speaker, "--paths", AUGMENTED_PATHS]
        jobs = [Job("augment", [*write, "--out", paths], ["speaker"])]
        for name, (_, arch) in BACK_TRANSLATED.items():
            config = self._config(arch)
            longer = (
                "--iterations",
                2 * config.iterations,
                "--set",
                f"validate_every={2 * config.validate_every}",
            )
            job = self._train(name, "--arch", arch, "--augmented", paths, *longer)
            jobs.append(job._replace(needs=["augment"]))
        return jobs

    def _r4r(self) -> list[Job]:
        splits = "--train-split", self.out / "R4R_train.json", "--val-split", f"{self.r4r_split}:a"
        preset = "quick" if self.preset == "small" else self.preset
        return [
            Job("r4r", ["vlnse", "data", "r4r", "--data", self.data, "--split", "train", "--out", self.out]),
            self._train("r4r", "--arch", "prevalent", *splits, preset=preset)._replace(needs=["r4r"]),
            self._search("r4r", ["r4r"], "--rule", "paper", "--size", 3, split=self.r4r_split),
        ]

    def _config(self, arch: str) -> TrainConfig:
        return resolve_config(chosen_settings(None, self.assignments, arch=arch, preset=self.preset))

    def _train(self, name: str, *flags: object, preset: str | None = None) -> Job:
        settings = [part for assignment in self.assignments for part in ("--set", assignment)]
        start = ["vlnse", "train", *self.inputs, "--preset", preset or self.preset, "--out", self.run(name)]
        return Job(f"train-{name}", [*start, *settings, *flags])

    def _search(self, name: str, runs: Sequence[str], *flags: object, split: object = "val_unseen") -> Job:
        start = [
            "vlnse",
            "search",
            *map(self.run, runs),
            *self.inputs,
            "--out",
            self.ensemble(name),
            "--json",
        ]
        needs = [f"train-{run}" for run in runs]
        return Job(f"search-{name}", [*start, "--split", split, "--holdout", *flags], needs)
