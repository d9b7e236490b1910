"""The modules that a launcher runs as child processes.

They are given by name because the launcher must not wait for their imports. A test checks the names.
"""

WORKER = "psgpu.worker.main"
SERVER = "psgpu.job.server_process"
