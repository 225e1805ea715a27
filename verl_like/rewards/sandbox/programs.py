"""What either kind of sandbox is given, and what it returns."""

from dataclasses import dataclass
from typing import Literal, Protocol

Limit = Literal["time", "memory", "output", "processes"]


@dataclass(frozen=True)
class Program:
    code: str  # Python
    stdin: str = ""


@dataclass(frozen=True)
class Result:
    stdout: str = ""
    stderr: str = ""
    exit_code: int | None = None
    exceeded: Limit | None = None

    @property
    def succeeded(self) -> bool:
        return self.exit_code == 0 and self.exceeded is None


class Sandbox(Protocol):
    """For use on the background loop. A fault of the sandbox itself is an `Outage`, and never a result."""

    async def run(self, programs: list[Program]) -> list[Result]:
        """The tests of one solution."""

    async def check(self) -> None:
        """Show that programs can run, and warn of what this sandbox cannot keep from them."""
