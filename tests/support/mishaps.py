"""Interrupts and forks at moments that a seed picks."""

import contextlib
import faulthandler
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback

import pytest

import colsnap

PACKAGE = os.path.dirname(colsnap.__file__)

may_fork = pytest.mark.filterwarnings("ignore:.*fork")
# Python reports and drops an interrupt that lands in a finalizer.
may_interrupt = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


def ctrl_c():
    raise KeyboardInterrupt


def signalled(action, delay, handler=ctrl_c):
    """Run `action` with a real signal due in `delay` seconds. Gives the interrupt, if any."""
    armed = True
    before = signal.signal(signal.SIGALRM, lambda *_: armed and handler())
    try:
        signal.setitimer(signal.ITIMER_REAL, max(delay, 1e-6))
        action()
        armed = False
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        armed = False
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    return None


def at_call(number, action, handler=ctrl_c):
    """Run `action`, and `handler` at the `number`th place in colsnap where a signal's could run.

    Those are the start of a Python function and the end of a built-in one. Gives whether
    `action` got that far.
    """
    counter, reached = itertools.count(), []

    def profile(frame, event, _):
        ours = event in ("call", "c_return") and frame.f_code.co_filename.startswith(PACKAGE)
        if ours and next(counter) == number:
            reached.append(True)
            handler()

    with contextlib.suppress(KeyboardInterrupt):
        sys.setprofile(profile)
        try:
            action()
        finally:
            sys.setprofile(None)
    return bool(reached)


def passes_in_a_child(check):
    """Whether `check` returns in a forked child, without raising, crashing or hanging."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        faulthandler.register(signal.SIGALRM, 2, chain=True)  # shows where it hung
        signal.alarm(20)
        check()
        os._exit(0)
    except BaseException:
        os.write(2, traceback.format_exc().encode())
    finally:
        os._exit(1)


@contextlib.contextmanager
def meanwhile(action):
    """Repeat `action` on another thread, with threads switching as often as they can."""
    done, errors = threading.Event(), []

    def repeat():
        try:
            while not done.is_set():
                action()
        except BaseException as error:
            errors.append(error)

    thread, interval = threading.Thread(target=repeat), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        sys.setswitchinterval(interval)
    if errors:
        raise errors[0]


def assert_forks_pass(background, check, forks=8, seed=0):
    """`check` passes in children that are forked while another thread repeats `background`."""
    rng = random.Random(seed)
    with meanwhile(background):
        for _ in range(forks):
            time.sleep(rng.uniform(0, 0.004))
            assert passes_in_a_child(check)


def prefetching():
    return [thread for thread in threading.enumerate() if thread.name == "colsnap-prefetch"]
