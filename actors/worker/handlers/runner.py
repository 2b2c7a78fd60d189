"""What the dispatcher asks of a place, other than trio itself, where handlers can run."""

from typing import TYPE_CHECKING, Any, Protocol

from actors.model.work import Outcome

if TYPE_CHECKING:
    from actors.worker.handlers.attempt import Attempt


class Report(Protocol):
    """Takes outcomes, on the event loop. `ctrl_c` says that one was cut short by a real Ctrl-C."""

    def __call__(self, outcomes: list[Outcome], ctrl_c: bool = False) -> None: ...


class Runner(Protocol):
    """A handler is to stop once its attempt is `stopped`, or its `call` is cancelled."""

    def start(self, attempts: "list[Attempt]") -> None:
        """Run whole attempts, with no trio task for each, and report their outcomes."""

    async def call(self, attempt: "Attempt") -> Any:
        """Run only the handler, for a trio task that sees to middleware and the timeout."""

    def stop(self, attempt: "Attempt") -> None:
        """Told that an attempt has become `stopped`."""

    def close(self) -> None:
        """Wait for no more handlers. An attempt whose handler runs on is `abandoned`."""
