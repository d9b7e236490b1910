"""The start and the end of every command: signals, failures as one line, and exit statuses.

Only what Python has loaded anyway is imported at the top, so that Ctrl-C is handled from the first moment.
"""

import gc
import importlib
import os
import signal
import sys

_RESEND_SECONDS = 0.05

# The last signal that was to end the command, and what its handler raised. That can come up in any code, which may turn
# it into another exception, as the imports of compiled modules do.
_stop: tuple[int, BaseException] | None = None


def run_command(module_name: str) -> None:
    """Import a module and call its `run`. Only a bug, in psgpu or in a user's model, ends with a traceback."""
    try:
        try:
            _set_ctrl_c(_raise_stop)
            _run(module_name)
        finally:
            _set_ctrl_c(signal.SIG_DFL)  # there is nothing left to tidy up
    except (Exception, KeyboardInterrupt) as error:
        sys.exit(_report(_stop[1] if _stop else error))
    finally:
        gc.freeze()  # or else Python's exit searches all of numba's objects for garbage, several times over


def end_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, _raise_stop)


def _run(module_name: str) -> None:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # psgpu reports gRPC's failures itself
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.unraisablehook = _resend_lost_stop
    from psgpu.process.failures import memory_to_report, on_exhausted_thread
    from psgpu.process.standard_streams import check_output_written, guard_standard_streams

    guard_standard_streams()
    on_exhausted_thread(_report)
    try:
        with memory_to_report():
            importlib.import_module(module_name).run()
    except SystemExit as end:  # as after --help
        if end.code:
            raise
    check_output_written()


def _set_ctrl_c(handler: "signal._HANDLER") -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # as it is in a shell's background job
        signal.signal(signal.SIGINT, handler)


def _raise_stop(number: int, frame: object) -> None:
    global _stop
    if number == signal.SIGINT:
        _stop = (number, KeyboardInterrupt())
    else:
        from psgpu.errors import JobError

        _stop = (number, JobError("stopped by SIGTERM"))
    raise _stop[1]


def _resend_lost_stop(lost: "sys.UnraisableHookArgs") -> None:
    """Python prints and drops an exception in a destructor or a callback, and the command would go on."""
    if _stop is None or lost.exc_value is not _stop[1]:
        if not isinstance(lost.exc_value, MemoryError):  # one that matters will reach `_report`
            sys.__unraisablehook__(lost)
        return
    import threading

    timer = threading.Timer(_RESEND_SECONDS, signal.pthread_kill, (threading.main_thread().ident, _stop[0]))
    timer.daemon = True
    timer.start()


def _report(error: BaseException) -> int:
    """Print one line and return the exit status, or raise the error if it is a bug. An exhausted process ends here."""
    name = os.path.basename(sys.argv[0])
    if isinstance(error, KeyboardInterrupt):
        print(f"{name}: interrupted by Ctrl-C", file=sys.stderr)
        return 128 + signal.SIGINT
    from psgpu.errors import InputError
    from psgpu.process.failures import exhaustion, explained
    from psgpu.process.standard_streams import ReaderLeftError

    if isinstance(error, ReaderLeftError):
        return 1
    known = explained(error)
    if known is None:
        raise error
    print(f"{name}: error: {known}", file=sys.stderr)
    if exhaustion(error):  # gRPC's own ending needs new threads, and would wait for them for ever
        sys.stdout.flush()
        os._exit(1)
    return 2 if isinstance(known, InputError) else 1
