"""The recipe of the shipped `hit-uav` model. Run it again to resume.

python training/hit_uav.py HIT_UAV/normal_xml OUT
"""

import sys
from pathlib import Path

from rounds import train_round

from hrldet_ros.data.datasets.formats import read_dataset
from hrldet_ros.training.engine.stage_allocation import create_spec

# The steps of each stage. Each round starts from the previous round's model.
ROUNDS = {
    "white-hot": {"survey": 4500, "glimpse": 3500, "agent": 1000, "distill": 200},
    "black-hot": {"survey": 2400, "glimpse": 2000, "agent": 400, "distill": 100},
    "hit-uav": {"glimpse": 6000, "agent": 400, "distill": 100},
}


def main(dataset_path: Path, output_directory: Path) -> None:
    dataset = read_dataset(dataset_path, "train")
    spec = create_spec(dataset, None, survey_size=768)
    # No `plan` stage: on these small frames zoom gains nothing, and INT8 loses too much AP.
    search = spec.search.with_changes("hit-uav", zooms=0, glimpses=100)
    spec = spec.with_changes("hit-uav", planner=False, search=search)
    model = None
    for seed, (name, stage_steps) in enumerate(ROUNDS.items()):
        round_spec = spec.with_changes(name, thermal=model is not None)
        model = train_round(dataset, round_spec, output_directory / name, stage_steps, model, seed)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
