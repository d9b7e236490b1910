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
