"""A dataset as a source for the real Grain."""

import shutil
import subprocess
import sys
from itertools import islice

import pytest

import colsnap

grain = pytest.importorskip("grain")


def batches(ds):
    sampler = grain.samplers.IndexSampler(len(ds), shuffle=True, num_epochs=2, seed=1)
    operations = [grain.transforms.Batch(4)]
    return iter(grain.DataLoader(data_source=ds, sampler=sampler, operations=operations))


def test_a_checkpoint_restores_in_a_new_process_and_not_for_other_data(tmp_path):
    steps = batches(colsnap.write(tmp_path / "d", range(30)).select(slice(2, None)))
    head = list(islice(steps, 3))
    state = steps.get_state()
    command = [sys.executable, __file__, shutil.copytree(tmp_path / "d", tmp_path / "moved")]
    printed = subprocess.check_output(command, input=state).decode().strip()
    assert len(head) == 3 and printed == str([batch.tolist() for batch in steps])
    other = colsnap.write(tmp_path / "other", range(1, 31)).select(slice(2, None))
    with pytest.raises(ValueError, match="DataSource in checkpoint does not match"):
        batches(other).set_state(state)


def test_a_map_dataset_reads_every_element(tmp_path):
    ds = colsnap.write(tmp_path / "d", ({"id": i} for i in range(30)))
    found = grain.MapDataset.source(ds).shuffle(0).batch(8).to_iter_dataset()
    assert sorted(i for batch in found for i in batch["id"]) == list(range(30))


if __name__ == "__main__":
    resumed = batches(colsnap.open(sys.argv[1]).select(slice(2, None)))
    resumed.set_state(sys.stdin.buffer.read())
    print([batch.tolist() for batch in resumed])
