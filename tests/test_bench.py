"""The benchmarks run, and notice a store that is wrong. Nothing here asserts a time."""

import functools
import json
from dataclasses import replace

import numpy as np
import pytest

from bench.__main__ import main
from bench.harness import Bench
from bench.report import Row, faster, within
from bench.stores.native import Floor
from bench.workloads import ODD_WORKLOADS, WORKLOADS, WrongValue


def test_a_quick_run_prints_and_saves_its_rows(tmp_path, capsys):
    suites, saved = ["write", "seek", "read", "shapes"], tmp_path / "rows.json"
    options = ["--quick", "--only", "tokens", "--stores", "floor", "--all"]
    main([*suites, *options, "--dir", str(tmp_path), "--json", str(saved)])
    rows, printed = json.loads(saved.read_text())["rows"], capsys.readouterr().out
    assert {row["suite"] for row in rows} == set(suites)
    assert all(row["work"] in printed and "colsnap" in row["figures"] for row in rows)
    assert list(tmp_path.iterdir()) == [saved]


@pytest.mark.parametrize("workload", [*WORKLOADS, *ODD_WORKLOADS])
def test_colsnap_and_the_floor_pass_the_value_check(tmp_path, workload):
    bench = Bench(tmp_path, ["colsnap", "floor"], [workload], quick=True)
    (data,) = bench.workloads(workload)
    for store in bench.stores(data):
        bench.write(store, data)


def retyped(batch):
    return batch | {"id": batch["id"].astype(np.int32)}


def frozen(batch):
    batch["id"].setflags(write=False)
    return batch


FAULTS = {
    "another element": lambda good: replace(good, get=lambda i: good.get(i // 2)),
    "another order": lambda good: replace(good, take=lambda rows: good.take(np.sort(rows))),
    "another dtype": lambda good: replace(good, take=lambda rows: retyped(good.take(rows))),
    "a read-only copy": lambda good: replace(good, take=lambda rows: frozen(good.take(rows))),
    "a shared copy": lambda good: replace(good, get=functools.cache(good.get)),
    "an empty scan": lambda good: replace(good, scan=lambda: iter(())),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_value_check_catches_a_wrong_store(tmp_path, fault):
    class Wrong(Floor):
        def open(self, path, access):
            return FAULTS[fault](super().open(path, access))

    bench = Bench(tmp_path, workload_names=["tokens"], quick=True)
    (data,) = bench.workloads()
    with pytest.raises(WrongValue):
        bench.write(Wrong(data.workload), data)


@pytest.mark.parametrize(
    ("figures", "verdict"),
    [
        ({"colsnap": 2, "floor": 1, "quick": 4, "slow": 9}, "met"),
        ({"colsnap": 2, "floor": 1, "quick": 3, "slow": 9}, "MISSED"),
        ({"colsnap": 2, "floor": 1.6, "quick": 3}, "met"),
        ({"colsnap": 2, "floor": 1}, ""),
    ],
)
def test_a_row_is_judged_against_the_best_peer_or_the_floor(figures, verdict):
    assert Row("work", "workload", figures, [faster(2), within(1.25)]).verdict == verdict
