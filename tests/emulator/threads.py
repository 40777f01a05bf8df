"""When one thread learns what another has waited for on the device.

A background save waits for its copies, but that holds back nothing that the main thread launches meanwhile. So the two
have a clock each, and one follows the other only where work is handed over or a result is taken.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import wraps
from threading import Thread

from tests.emulator.native import lib


def _handing_over(method):
    @wraps(method)
    def hand_over(*args, **kwargs):
        lib.hand_to_background()
        return method(*args, **kwargs)

    return hand_over


def _taking_back(method, has_ended):
    @wraps(method)
    def take_back(work, *args, **kwargs):
        try:
            return method(work, *args, **kwargs)
        finally:
            if has_ended(work):
                lib.follow_background()

    return take_back


def install():
    bootstrap = Thread._bootstrap

    def bootstrap_in_background(thread):
        lib.enter_background()
        bootstrap(thread)

    Thread._bootstrap = bootstrap_in_background
    Thread.start = _handing_over(Thread.start)
    ThreadPoolExecutor.submit = _handing_over(ThreadPoolExecutor.submit)
    Thread.join = _taking_back(Thread.join, lambda thread: not thread.is_alive())
    for name in ("result", "exception", "done"):
        setattr(Future, name, _taking_back(getattr(Future, name), Future.done))
