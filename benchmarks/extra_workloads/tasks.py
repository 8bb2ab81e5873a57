"""Tasks that do next to nothing, so that the time is all overhead."""

from operator import neg

from workloads.payloads import CorruptMessageError
from workloads.timing import Effort, Figures, seconds_per_operation
from workloads.transports import Transport

from .messages import require_pool

WORKERS = 2
# Loky's workers collect garbage once a second, and one such pause must not be the whole of a short pass.
_LEAST_TASKS = 2000


def _check(results: list[int], count: int) -> None:
    if results != list(range(0, -count, -1)):
        raise CorruptMessageError(count)


def tiny_imap(transport: Transport, effort: Effort) -> Figures:
    require_pool(transport)
    with transport.context.Pool(WORKERS) as pool:
        return {"seconds": seconds_per_operation(lambda count: _check([*pool.imap(neg, range(count))], count), effort)}


def tiny_futures(transport: Transport, effort: Effort) -> Figures:
    require_pool(transport)
    with transport.executor(WORKERS) as executor:
        submit = executor.submit

        def flat_out(count: int) -> None:
            futures = [submit(neg, number) for number in range(count)]
            _check([future.result() for future in futures], count)

        def in_turn(count: int) -> None:
            _check([submit(neg, number).result() for number in range(count)], count)

        return {work.__name__: seconds_per_operation(work, effort, _LEAST_TASKS) for work in (flat_out, in_turn)}
