"""The benchmark's workload `kernels`, at sizes that a CPU can run."""

from dataclasses import replace

from mmcot_ds.commands.benchmark import kernel_workload
from mmcot_ds.commands.benchmark.workloads import WORKLOADS


def test_both_sides_of_each_comparison_compute_the_same(monkeypatch):
    for name, value in {"ATTENTION_TOKENS": (70,), "PRODUCT_ROWS": 9, "HEAD_ROWS": 3, "CALLS_PER_REPEAT": 1}.items():
        monkeypatch.setattr(kernel_workload, name, value)
    spec = replace(WORKLOADS["kernels"].spec, model="tiny", device="cpu", dtype="float32", repeats=2)
    figures = kernel_workload.time_kernels(spec)

    assert [name.split()[0] for name in figures] == ["attention"] * 2 + ["product"] * 4
    for row in figures.values():
        assert row["relative_difference"] < 1e-5
        assert row["ours_over_peer"] == row["seconds"]["ours"]["median"] / row["seconds"]["peer"]["median"]
