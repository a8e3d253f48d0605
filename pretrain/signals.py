"""The signals that ask a run to stop, or to pause."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)


class StopSignal(BaseException):
    """Raised wherever the program stands. As with KeyboardInterrupt, no library catches it."""


@dataclass
class StopRequest:
    is_made: bool = False
    interrupt_count: int = 0


@contextmanager
def _handling(
    handle: Callable[[int], None], numbers: Sequence[int] = STOP_SIGNALS
) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()  # No other may set handlers.
    previous = {
        number: signal.signal(number, lambda received, _: handle(received))
        for number in (numbers if is_main else ())
        if not (number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN)  # nohup.
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def stopping_at_once() -> AbstractContextManager[None]:
    """For the time in which there is nothing to save."""

    def stop(_: int) -> None:
        raise StopSignal

    return _handling(stop)


@contextmanager
def noting_stop_signals(earlier: StopRequest | None = None) -> Iterator[StopRequest]:
    """A second Ctrl-C interrupts. Other signals may well come twice: directly, and passed on."""
    request = earlier or StopRequest()

    def note(number: int) -> None:
        request.is_made = True
        request.interrupt_count += number == signal.SIGINT
        if request.interrupt_count > 1:
            raise KeyboardInterrupt

    with _handling(note):
        yield request


def passing_on_suspension(send: Callable[[signal.Signals], None]) -> AbstractContextManager[None]:
    """Ctrl-Z and `fg` also reach those whom `send` signals."""

    def suspend(_: int) -> None:
        send(signal.SIGSTOP)
        signal.raise_signal(signal.SIGSTOP)
        send(signal.SIGCONT)

    return _handling(suspend, [signal.SIGTSTP])
