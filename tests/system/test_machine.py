from psgpu.system.machine import cpu_allowance, memory_allowance


def test_the_cpu_allowance_obeys_a_parent_cgroups_quota(tmp_path):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/job/cpu.max").write_text("max 100000\n")
    (tmp_path / "pod/cpu.max").write_text("50000 100000\n")
    (tmp_path / "own").write_text("0::/pod/job\n")
    assert cpu_allowance(tmp_path, tmp_path / "own") == 1


def test_the_memory_allowance_obeys_a_parent_cgroups_limit(tmp_path):
    (tmp_path / "pod/job").mkdir(parents=True)
    (tmp_path / "pod/job/memory.max").write_text("max\n")
    (tmp_path / "pod/memory.max").write_text("1048576\n")
    (tmp_path / "own").write_text("0::/pod/job\n")
    assert memory_allowance(tmp_path, tmp_path / "own") == 1048576


def test_version_1_has_a_path_for_each_controller_and_tells_of_limits_above_a_container(tmp_path):
    for group, limit in (("slurm/job 1", 3 << 20), ("slurm/job 1/step", 2**63 - 4096), ("other", 1 << 20)):
        (tmp_path / "memory" / group).mkdir(parents=True)
        (tmp_path / "memory" / group / "memory.limit_in_bytes").write_text(f"{limit}\n")
    (tmp_path / "own").write_text("4:memory:/slurm/job 1/step\n2:cpu,cpuacct:/other\n0::/\n")
    assert memory_allowance(tmp_path, tmp_path / "own") == 3 << 20
    (tmp_path / "memory/memory.stat").write_text(f"cache 7\nhierarchical_memory_limit {2 << 20}\n")
    assert memory_allowance(tmp_path, tmp_path / "own") == 2 << 20
