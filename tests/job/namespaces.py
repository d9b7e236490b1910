"""Machines that are namespaces of this one. Each is given as the start of a command that runs on it."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.running import command, in_background, isolated, program, wait_until

IPV4 = ("10.0.0.1/24", "10.0.0.2/24")
IPV6 = ("fd00::1/64 nodad", "fd00::2/64 nodad")


@contextlib.contextmanager
def network_namespace(unshare):
    """Give the id of an idle process that keeps a new namespace alive. `unshare` is the start of its command."""
    with in_background([*unshare, "sh", "-c", "echo; exec sleep 600"]) as holder:
        holder.stdout.readline()  # it is in its namespace once it prints
        yield holder.pid


def entering(pid, *other_kinds):
    """Return the start of a command that runs in that process's network."""
    prefix = ["nsenter", "-t", str(pid), "--net", *other_kinds]
    if os.geteuid() != 0:
        prefix += ["--user", "--preserve-credentials"]
    return prefix


def ip(machine, words, check=True):
    return subprocess.run([*machine, program("ip"), *words.split()], check=check)


@contextlib.contextmanager
def two_machines(addresses=IPV4):
    """They see only each other."""
    with (
        network_namespace(isolated("net")) as first,
        network_namespace([*entering(first), "unshare", "--net"]) as second,  # in the first's user namespace
    ):
        machines = [entering(first), entering(second)]
        if ip(machines[0], f"link add net0 type veth peer name net0 netns {second}", check=False).returncode:
            pytest.skip("this machine has no veth links")
        for machine, address in zip(machines, addresses, strict=True):
            if ip(machine, f"addr add {address} dev net0", check=addresses != IPV6).returncode:
                pytest.skip("this machine has no IPv6")
            ip(machine, "link set net0 up")
            ip(machine, "link set lo up")
        yield machines


def named(machine, name, hosts):
    """Return the machine with a host name, and with the file `hosts` as its /etc/hosts."""
    script = f'hostname {name} && mount --bind {hosts} /etc/hosts && exec "$@"'
    return [*machine, "unshare", "--uts", "--mount", "sh", "-c", script, "sh"]


@contextlib.contextmanager
def remembering_absence(machine, directory, seconds):
    """Make the machine take a name under the directory for absent for that long after it was, as NFS does.

    Gives the machine, and the path at which this process has the machine's view of the directory.
    """
    options = f"attr_timeout=0,entry_timeout=0,negative_timeout={seconds}"
    words = [*machine, "unshare", "--mount", program("bindfs"), "-f", "-o", options, directory, directory]
    with in_background(words) as mounter:
        mounts = Path(f"/proc/{mounter.pid}/mounts")
        wait_until(lambda: mounter.poll() is not None or f" {directory} fuse" in _text_if_alive(mounts))
        if mounter.poll() is not None:
            pytest.skip("this machine does not allow FUSE")
        yield entering(mounter.pid, "--mount"), Path(f"/proc/{mounter.pid}/root{directory}")


def _text_if_alive(path):
    try:
        return path.read_text()
    except OSError:
        return ""


@contextlib.contextmanager
def torchrun(machines, *flags, master="10.0.0.1", name="train", **options):
    """Run one of psgpu's commands under torchrun on each machine, and give the processes."""
    _python, *job = command(name, **options)
    with contextlib.ExitStack() as stack:
        nodes = []
        for rank, machine in enumerate(machines):
            place = f"--nnodes {len(machines)} --node-rank {rank} --master-addr {master} --master-port 29500".split()
            words = [*machine, sys.executable, "-m", "torch.distributed.run", *place, *flags, *job]
            nodes.append(stack.enter_context(in_background(words, stderr=subprocess.STDOUT)))
        yield nodes
