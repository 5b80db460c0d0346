"""What a job returned or raised somewhere else: in another thread or task, or on another event loop."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Outcome(Generic[T]):
    value: T
    error: BaseException | None = None

    def unwrap(self) -> T:
        if self.error is None:
            return self.value
        try:
            raise self.error
        finally:
            self.error = None  # its traceback leads back here
