"""What `test_trainers.py` runs, and the program that runs it: `trainer_cases.py FOLDER`.
It runs the cases that `FOLDER/chosen.json` names.

Importing the frameworks takes longer than all the training, so three processes do everything: one
alone, and two as ranks. A case is a row of legs, each ended by a kill or a stop, and a leg that
follows one on another number of ranks waits for its record.
"""

import faulthandler
import gc
import json
import multiprocessing
import os
import subprocess
import sys
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

import colsnap

COUNT, BATCH, EPOCHS, MIX_STEPS = 24, 4, 3, 14
NEEDED_BY_WORKERS = [
    "colsnap.torch",
    "torchdata.stateful_dataloader",
    "transformers.data.data_collator",
    "transformers.trainer_utils",
]


class Case(NamedTuple):
    way: str
    kind: str
    run: str
    ranks: int
    workers: int = 0
    refusal: str | None = None

    @property
    def name(self):
        return "-".join(map(str, self[:5]))

    @property
    def legs(self):
        """Each leg's number of ranks, and the step after which it is killed."""
        ranks, other, epoch = self.ranks, 3 - self.ranks, COUNT // BATCH // self.ranks
        return {
            "fresh": [(ranks, None)],
            "saved_only": [(ranks, epoch + 2)],
            "mid_epoch": [(ranks, epoch + 2), (ranks, None)],
            "last_step": [(ranks, epoch), (ranks, None)],
            "epoch_end": [(ranks, epoch), (ranks, None)],
            "stopped": [(ranks, epoch + 2), (ranks, None)],
            "stopped_at_epoch_end": [(ranks, epoch), (ranks, None)],
            "after_last_step": [(ranks, epoch), (ranks, epoch + 2), (ranks, None)],
            "second_last_step": [(ranks, 2 * epoch), (ranks, None)],
            "twice": [(ranks, epoch + 1), (ranks, epoch + 2), (ranks, None)],
            "other_ranks": [(ranks, epoch + 2), (other, None)],
            "other_ranks_at_last_step": [(ranks, epoch), (other, None)],
            "other_ranks_and_back": [(ranks, epoch + 1), (other, epoch + 2), (ranks, None)],
        }[self.run]


SAME_RANKS = ["fresh", "mid_epoch", "last_step", "epoch_end", "twice"]
ANY_RANKS = [*SAME_RANKS, "other_ranks", "other_ranks_at_last_step", "other_ranks_and_back"]
# A framework that resumes by its count of steps cannot change ranks, whatever the dataset.
WAYS = {
    "own_iterate": (["view", "mix"], ANY_RANKS),
    "own_loader": (["dataset", "mix"], ANY_RANKS),
    "data_loader": (["view"], ANY_RANKS),
    "data_loader_around": (["mix"], ANY_RANKS),
    "stateful": (["dataset"], ANY_RANKS),
    "stateful_around": (["view", "mix"], ANY_RANKS),
    "accelerate_recipe": (["view", "mix"], ANY_RANKS),
    "accelerate_skips_loader": (["dataset"], SAME_RANKS),
    "accelerate_skips_sampler": (["dataset"], SAME_RANKS),
    "trainer_recipe": (["view", "mix"], ANY_RANKS),
    "trainer_with_loader": (["dataset", "mix"], SAME_RANKS[:3]),
    "trainer_with_sampler": (["dataset"], SAME_RANKS),
    "lightning_recipe": (["view", "mix"], ANY_RANKS),
    "lightning_with_loader": (["dataset", "mix"], SAME_RANKS),
    "lightning_stateful": (["dataset"], ["fresh", "mid_epoch", "last_step", "twice"]),
}
CASES = [
    Case(way, kind, run, ranks, 2 * ((number + ranks) % 2))
    for way, (kinds, runs) in WAYS.items()
    for kind, (number, run), ranks in product(kinds, enumerate(runs), (1, 2))
    if (kind, run) != ("mix", "epoch_end")
]
CASES += [
    Case("lightning_with_sampler", "dataset", "fresh", 2, 2),
    Case("lightning_with_sampler", "dataset", "epoch_end", 1),
    Case("lightning_with_sampler", "dataset", "epoch_end", 1, 2, "give it a colsnap.torch.Loader"),
    Case("lightning_stateful", "dataset", "epoch_end", 2),
    Case("lightning_stateful", "dataset", "other_ranks", 1, 2, "ExactResume"),
    Case("lightning_with_loader", "dataset", "other_ranks", 2),
    Case("lightning_with_loader", "dataset", "other_ranks", 1, 0, "ExactResume"),
    Case("lightning_with_loader", "dataset", "other_ranks_at_last_step", 2, 0, "ExactResume"),
    Case("lightning_with_loader", "mix", "other_ranks", 1),
    Case("lightning_by_steps", "dataset", "epoch_end", 1),
    Case("lightning_by_steps_alone", "dataset", "epoch_end", 1),
    Case("lightning_by_steps", "dataset", "stopped", 1, 0, "last 4 steps of epoch 1.*ExactResume"),
    Case("lightning_by_steps_alone", "dataset", "stopped_at_epoch_end", 1),
    Case("lightning_recipe_by_steps_alone", "dataset", "epoch_end", 1),
    Case("lightning_recipe_by_steps_alone", "dataset", "stopped", 2),
    Case("lightning_recipe_by_steps_alone", "dataset", "stopped_at_epoch_end", 1),
    Case("lightning_recipe", "dataset", "stopped", 1),
    Case("lightning_recipe", "dataset", "after_last_step", 1),
    Case("lightning_recipe", "mix", "stopped", 1),
    Case("lightning_is_told_to_stop", "dataset", "stopped", 1),
    Case("lightning_takes_up_the_recipe", "dataset", "stopped", 1),
    Case("lightning_takes_up_the_recipe", "dataset", "after_last_step", 1),
    Case("lightning_fits_again", "dataset", "fresh", 1),
    Case("lightning_fits_again", "mix", "fresh", 1),
    Case("lightning_accumulates", "dataset", "mid_epoch", 1),
    Case("lightning_accumulates", "mix", "mid_epoch", 2),
    Case("lightning_cycles", "dataset", "fresh", 1),
    Case("lightning_cycles", "dataset", "last_step", 1),
    Case("lightning_cycles", "dataset", "twice", 1),
    Case("lightning_recipe_cycles", "dataset", "stopped_at_epoch_end", 1),
    Case("lightning_recipe_cycles", "dataset", "second_last_step", 2),
    Case("lightning_beside_a_mix", "dataset", "twice", 1),
    Case("lightning_recipe_beside_a_mix", "dataset", "last_step", 1, 2),
    Case("lightning_recipe_beside_a_mix", "dataset", "stopped", 2),
    Case("lightning_beside_another_kind", "mix", "last_step", 1),
    Case("lightning_reloads", "mix", "last_step", 1),
    Case("lightning_reloads", "mix", "epoch_end", 1),
    Case("lightning_reloads", "mix", "stopped_at_epoch_end", 1),
    Case("lightning_validates_shuffled", "dataset", "epoch_end", 1),
    Case("lightning_tests_twice", "mix", "fresh", 1),
    Case("lightning_saves_at_every_hook", "dataset", "fresh", 1),
    Case("lightning_saves_on_validation", "dataset", "mid_epoch", 1),
    Case("lightning_saves_on_validation", "dataset", "last_step", 1),
    Case("lightning_saves_on_validation", "dataset", "other_ranks", 1),
    Case("lightning_saves_on_validation", "dataset", "other_ranks_at_last_step", 2),
    Case("lightning_saves_on_exception", "dataset", "mid_epoch", 1),
    Case("lightning_saves_on_exception", "dataset", "last_step", 1),
    Case("lightning_saves_on_exception", "mix", "mid_epoch", 1),
    Case("lightning_in_short_epochs", "mix", "mid_epoch", 1),
    Case("lightning_in_short_epochs", "mix", "epoch_end", 1, 0, "gave this mix no state"),
    Case("lightning_recipe_in_short_epochs", "mix", "epoch_end", 2),
    Case("lightning_recipe_in_short_epochs", "mix", "last_step", 1),
    Case("lightning_validates_on_a_mix", "dataset", "epoch_end", 1),
    Case("lightning_could_share_again", "dataset", "fresh", 2),
    Case("trainer_resumes_its_end", "mix", "fresh", 1),
    Case("trainer_resumes_its_end", "dataset", "fresh", 1),
    Case("trainer_evaluates", "mix", "fresh", 1, 0, "cannot be an eval_dataset"),
    Case("trainer_cannot_share", "dataset", "fresh", 2, 0, "loader_options="),
    Case("trainer_accumulates", "dataset", "mid_epoch", 1),
    Case("trainer_accumulates", "dataset", "other_ranks", 1),
    Case("trainer_prepares_sampler", "dataset", "mid_epoch", 1, 2),
    Case("trainer_prepares_sampler", "dataset", "epoch_end", 2),
    Case("trainer_prepares_sampler", "dataset", "mid_epoch", 2),
    Case("trainer_shares_again", "dataset", "fresh", 2, 0, "out again"),
    Case("accelerate_stateful", "dataset", "mid_epoch", 1),
    Case("accelerate_stateful", "dataset", "last_step", 1, 2),
    Case("accelerate_saves_sampler", "dataset", "saved_only", 1, 0, r"state_dict\(steps\)"),
    Case("accelerate_shares_again", "dataset", "fresh", 2, 0, "out again"),
    Case("accelerate_shares_loader_again", "dataset", "fresh", 2, 0, "loop over the Loader"),
    Case("sampler_without_rank", "dataset", "fresh", 2, 0, "rank= and world_size="),
    Case("workers_around_loader", "dataset", "fresh", 1, 0, "num_workers"),
    Case("data_loader", "mix", "fresh", 1, 0, "use colsnap.torch.Loader"),
]
# Five batches of two sizes, so that two ranks have to split one.
BATCHING = {"budget": {"budget": 12, "by": "seconds"}, "drawn": {"weights": "seconds"}}
BATCHING["ahead"] = {"prefetch": 3}
ENDLESS = ("mix", "mix_after")
CASES += [
    Case(f"{trainer}_recipe", *rest)
    for trainer in ("accelerate", "lightning", "trainer")
    for rest in [
        ("budget", "other_ranks_and_back", 1, 2),
        ("budget", "last_step", 2),
        ("drawn", "other_ranks", 1),
        ("ahead", "twice", 1),
        ("ahead", "other_ranks_at_last_step", 2),
        ("packs", "other_ranks", 2),
        ("clips", "other_ranks", 1, 2),
        ("mix_after", "other_ranks", 2),
    ]
]
CASES += [Case("stateful", "budget", "other_ranks", 2)]


def write_data(folder):
    colsnap.write(folder / "timed", ({"id": n, "seconds": 2 + n % 2} for n in range(COUNT)))
    colsnap.write(folder / "text", ({"id": np.full(1 + n % 2, n)} for n in range(2 * COUNT)))
    colsnap.write(folder / "steps", ({"id": n, "episode": n // 4} for n in range(2 * COUNT)))
    colsnap.write(folder / "data", ({"id": number} for number in range(2 * COUNT)))
    colsnap.write(folder / "half", ({"id": number} for number in range(COUNT)))


def data_of(folder, kind):
    if kind in BATCHING:
        return colsnap.open(folder / "timed")
    if kind == "packs":
        return colsnap.open(folder / "text").pack(3)
    if kind == "clips":
        return colsnap.open(folder / "steps").clips(2, 2, by="episode")
    ds = colsnap.open(folder / "data")
    if kind == "mix_after":
        earlier = data_of(folder, "mix").iterate(None, True, start=7)
        return colsnap.mix([ds.select(range(10, 48)), ds.select(range(5))], [3, 1], after=earlier)
    if kind == "mix":
        return colsnap.mix([ds.select(range(10)), ds.select(range(10, 48))], [1, 2])
    return ds.select(range(1, 2 * COUNT, 2)) if kind == "view" else colsnap.open(folder / "half")


def options_of(kind):
    """How a kind of data is batched."""
    return {"batch_size": None if kind == "budget" else BATCH, **BATCHING.get(kind, {})}


def ids_of(column):
    """An id for each element of a batch. A pack or a clip is known by its first."""
    return column.reshape(len(column), -1)[:, 0].tolist()


def record(folder, case, leg, rank):
    return folder / case.name / f"{leg}-{rank}.json"


def work(folder, rank, ranks):
    if ranks > 1:
        # A rank has gloo's threads, and a worker forked beside them may inherit a held lock. So
        # here workers come from a server without threads, and only the lone process forks.
        multiprocessing.set_start_method("forkserver")
        multiprocessing.set_forkserver_preload(NEEDED_BY_WORKERS)

    import torch
    import trainer_drivers

    gc.freeze()  # the frameworks collect garbage often, and the imports leave much to look through
    if ranks > 1:
        torch.distributed.init_process_group("gloo")
    chosen = json.loads((folder / "chosen.json").read_text())
    for number in range(3):  # first legs first, so that neither side waits long for the other
        for case in (case for case in CASES if case.name in chosen and number < len(case.legs)):
            (count, stop), before = case.legs[number], case.legs[number - 1] if number else (0, 0)
            if count != ranks:
                continue
            while not all(record(folder, case, number - 1, r).exists() for r in range(before[0])):
                time.sleep(0.01)
            (folder / case.name).mkdir(exist_ok=True)
            resumes, at_end = number > 0, case.run == "epoch_end"
            place = folder / case.name, case.kind, rank, ranks, case.workers
            leg = trainer_drivers.Leg(*place, resumes, stop, at_end, before[1])
            leg.stops = case.run.startswith("stopped") and not resumes
            print("case", case.name, number, flush=True)
            faulthandler.dump_traceback_later(60, exit=True)
            refusal = trainer_drivers.run(case.way, leg)
            faulthandler.cancel_dump_traceback_later()
            gc.collect()  # or a forked worker would, and wait for threads that it does not have
            file = record(folder, case, number, rank)
            file.with_suffix("").write_text(json.dumps([leg.steps, leg.validations, refusal]))
            file.with_suffix("").rename(file)


def launch(folder):
    write_data(folder)
    shared = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "PYTHONWARNINGS": "ignore"}
    group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "lo"}
    group |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    places = {"0 1": {}} | {f"{r} 2": group | {"RANK": r, "LOCAL_RANK": r} for r in "01"}
    running = {}
    for place, env in places.items():
        with (folder / f"{place}.log").open("w") as log:
            command = [sys.executable, __file__, folder, *place.split()]
            env = os.environ | shared | env
            running[place] = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    while any(process.poll() != 0 for process in running.values()):
        for place, process in running.items():
            if process.poll():  # the namespace ends the others
                sys.exit((folder / f"{place}.log").read_text()[-6000:])
        time.sleep(0.1)


if __name__ == "__main__":
    if sys.argv[2:]:
        work(Path(sys.argv[1]), *map(int, sys.argv[2:]))
    else:
        launch(Path(sys.argv[1]))
