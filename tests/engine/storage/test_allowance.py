"""The room for the page cache, from files laid out as Linux documents them."""

import pytest

from colsnap.engine.storage import allowance

MB = 1 << 20


def room(tmp_path, monkeypatch, groups, files):
    files = {"proc/meminfo": "MemTotal: 4096000 kB\nMemAvailable: 1024000 kB\n", **files}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}".rstrip() + "\n")
    monkeypatch.setattr(allowance, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(allowance, "_CGROUPS", tmp_path / "sys")
    return allowance._room_at.__wrapped__(0) // MB


def version_2(folder, most, high="max"):
    return {
        f"{folder}/memory.max": most,
        f"{folder}/memory.high": high,
        f"{folder}/memory.current": 250 * MB,
        f"{folder}/memory.stat": f"anon 1\nactive_file {50 * MB}\ninactive_file {100 * MB}",
    }


def version_1(folder, most):
    return {
        f"{folder}/memory.limit_in_bytes": most,
        f"{folder}/memory.usage_in_bytes": 250 * MB,
        f"{folder}/memory.stat": f"total_active_file {50 * MB}\ntotal_inactive_file {100 * MB}",
    }


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {}, 1000),
        ("0::/a/b", version_2("sys/a/b", "max"), 1000),
        ("0::/a/b", version_2("sys/a/b", 500 * MB), 400),
        ("0::/a/b", version_2("sys/a/b", "max", 300 * MB), 200),
        ("0::/job/step", version_2("sys/job/step", "max") | version_2("sys/job", 400 * MB), 300),
        ("0::/", version_2("sys", 600 * MB), 500),
        ("0::/", version_2("sys", 10 * MB), 16),
        ("4:memory:/a\n0::/", version_1("sys/memory/a", 9223372036854771712), 1000),
        ("4:cpu,memory:/a\n0::/", version_1("sys/memory/a", 500 * MB), 400),
        ("4:memory:/docker/abc\n0::/", version_1("sys/memory", 500 * MB), 400),
        ("nonsense", {}, 1000),
    ],
)
def test_the_room_is_what_programs_leave_under_the_tightest_limit(
    tmp_path, monkeypatch, groups, files, expected
):
    assert room(tmp_path, monkeypatch, groups, files) == expected
