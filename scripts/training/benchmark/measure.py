"""Engines take turns, each in its own process, once their losses agree with eager's."""

import contextlib
import multiprocessing
import traceback
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import psutil

from .results import EAGER, LAYERS, Job, Measurement, Row, WarmUp
from .trainer import Trainer

EXIT_SECONDS = 10
ROUNDING = 2e-4  # of the loss
UPDATE = 0.1  # of the change that the updates have made to the loss
DEVIATIONS = 10  # of dropout's noise: it is in both losses, and is estimated from few draws


def measure(
    job: Job, engines: Sequence[str], rounds: int, seconds: float, announce: Callable[[str], None]
) -> Row:
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(_worker(job, name)) for name in dict.fromkeys([EAGER, *engines])}
        row = Row(job, {name: worker.result for name, worker in workers.items()})
        for worker in workers.values():
            worker.receive()
        noise = workers[EAGER].ask(Trainer.dropout_noise)
        for name, worker in workers.items():
            result = worker.result
            result.warm_up = worker.ask(Trainer.warm_up)
            if result.warm_up:
                result.failure = disagreement(result.warm_up, row.engines[EAGER].warm_up, noise)
            outcome = result.failure or f"first steps took {result.warm_up and result.warm_up.seconds:.1f} s"
            announce(f"{name}: {outcome}")
            if row.engines[EAGER].failure:
                return row
        for number in range(rounds):
            announce(f"round {number + 1} of {rounds}")
            for worker in workers.values():
                if turn := worker.ask(Trainer.turn, seconds):
                    worker.result.turns.append(turn)
        for name, worker in workers.items():
            if name in LAYERS:
                worker.result.profile = worker.ask(Trainer.profile)
    return row


def disagreement(actual: WarmUp, eager: WarmUp | None, noise: float) -> str | None:
    assert eager is not None
    for step, (loss, expected) in enumerate(zip(actual.losses, eager.losses, strict=True), 1):
        allowed = ROUNDING * abs(expected) + UPDATE * abs(expected - eager.losses[0]) + DEVIATIONS * noise
        if not abs(loss - expected) <= allowed:
            return f"the loss of step {step} is {loss:.6g}, and eager's is {expected:.6g} ± {allowed:.2g}"
    return None


class _Worker:
    """A `Trainer` in another process, which is suspended between requests since idle thread pools spin."""

    def __init__(self, connection: Connection, process: psutil.Process) -> None:
        self.connection, self.process, self.result = connection, process, Measurement()

    def ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """None once the engine has failed."""
        if self.result.failure:
            return None
        self.process.resume()
        with contextlib.suppress(BrokenPipeError):  # `receive` reports it
            self.connection.send((method, arguments))
        return self.receive()

    def receive(self) -> Any:
        try:
            answer, self.result.failure = self.connection.recv()
        except (EOFError, ConnectionResetError):
            answer, self.result.failure = None, "its process died"
        if not self.result.failure:
            self.process.suspend()
        return answer


@contextlib.contextmanager
def _worker(job: Job, engine: str) -> Iterator[_Worker]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    child = context.Process(target=_serve, args=(job, engine, theirs))
    child.start()
    theirs.close()
    process = psutil.Process(child.pid)
    try:
        yield _Worker(ours, process)
    finally:
        ours.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
        child.join(EXIT_SECONDS)
        child.kill()


def _serve(job: Job, engine: str, connection: Connection) -> None:
    try:
        trainer, answer = Trainer(job, engine), None
        while True:
            connection.send((answer, None))
            try:
                method, arguments = connection.recv()
            except EOFError:
                return
            answer = method(trainer, *arguments)
    except Exception as error:  # an engine's failure is a result of the comparison
        traceback.print_exc()
        connection.send((None, f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"))
