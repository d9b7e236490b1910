"""The start and the end of every child process. Its arguments are a module, a socket's descriptor and a directory."""

import gc
import importlib
import signal
import sys
import threading

from psgpu.process.channel import Failed, SocketChannel
from psgpu.process.failures import memory_to_report, on_exhausted_thread, reportable
from psgpu.process.standard_streams import guard_standard_streams
from psgpu.system.machine import keep_freed_memory

# These often hit all processes of a job. Children ignore them, and the launcher decides what follows.
LAUNCHERS_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_child(module_name: str, descriptor: int, directory: str) -> None:
    """Call the module's `main(channel)`, report any failure, and wait to be ended."""
    for number in LAUNCHERS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, LAUNCHERS_SIGNALS)
    keep_freed_memory()
    channel = SocketChannel(descriptor, directory)
    on_exhausted_thread(lambda error: channel.send(Failed(reportable(error))))
    try:
        threading.Thread(target=channel.listen, name="launcher", daemon=True).start()
    except RuntimeError as error:
        channel.send(Failed(reportable(error)))
        channel.listen()
    try:
        guard_standard_streams()
        with memory_to_report():
            gc.disable()  # imports make no garbage, and collecting costs a fifth of their time
            module = importlib.import_module(module_name)
            gc.freeze()
            gc.enable()
            module.main(channel)
    except BaseException as error:
        channel.send(Failed(reportable(error)))
    # Leaving now would break the peers' collectives, and bury the cause under their errors.
    threading.Event().wait()


if __name__ == "__main__":
    run_child(module_name=sys.argv[1], descriptor=int(sys.argv[2]), directory=sys.argv[3])
