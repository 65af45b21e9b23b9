"""Layouts of other machines, as folders of plain files."""

import pytest

from oarlock.localcluster import ClusterError, cgroups

ALL = "cpuset cpu io memory pids"


def hierarchies(folder, mounts, memberships):
    (folder / "mounts").write_text("\n".join(mounts))
    (folder / "cgroup").write_text("\n".join(memberships))
    return cgroups.hierarchies(folder)


def v2(folder, own, tree):
    """`tree` gives each cgroup's controllers and processes. Only a machine's real root has no cgroup.type."""
    for name, (controllers, processes) in tree.items():
        cgroup = folder / "fs" / name
        cgroup.mkdir(parents=True, exist_ok=True)
        (cgroup / "cgroup.controllers").write_text(controllers)
        (cgroup / "cgroup.procs").write_text(processes)
        if name:
            (cgroup / "cgroup.type").write_text("domain")
    return hierarchies(folder, [f"cgroup2 {folder}/fs cgroup2 rw 0 0"], [f"0::/{own}"])


def test_on_v1_nodes_go_beneath_the_callers_cgroup_in_every_mounted_hierarchy(tmp_path):
    found = hierarchies(
        tmp_path,
        ["cgroup /c/cpuset cgroup rw,cpuset 0 0", "cgroup /c/both cgroup rw,cpu,cpuacct 0 0", "x /c/u cgroup2 rw 0 0"],
        ["3:rdma:/", "2:cpu,cpuacct:/user.slice", "1:cpuset:/", "0::/session"],
    )
    assert not cgroups.is_v2(found)
    assert [str(parent) for parent in cgroups.parents(found)] == ["/c/both/user.slice", "/c/cpuset", "/c/u/session"]


@pytest.mark.parametrize(("in_slice", "expected"), [(ALL, "user.slice"), ("memory pids", "")])
def test_on_v2_nodes_go_beneath_the_nearest_cgroup_that_can_hand_out_controllers(tmp_path, in_slice, expected):
    tree = {"": (ALL, "2\n"), "user.slice": (in_slice, ""), "user.slice/session": (in_slice, "40\n")}
    assert cgroups.parents(v2(tmp_path, "user.slice/session", tree)) == [tmp_path / "fs" / expected]


def test_on_v2_missing_controllers_are_named(tmp_path):
    with pytest.raises(ClusterError, match="cpu, cpuset, memory, pids"):
        cgroups.parents(v2(tmp_path, "", {"": ("hugetlb", "1\n")}))
