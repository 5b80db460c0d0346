"""`@exactly_once`: a tool whose write to the app's Postgres commits together with the record of its result.

Each run is one transaction. It first inserts the call's idempotency key, which waits for any other open transaction
that has inserted it. So a run either finds the call's result, or is the only one at work on the call.

    the run                       then
    commits, or finds a result    that is the call's result
    loses its connection          it runs again, and so finds out whether its commit arrived
    fails or times out            the failure is stored in the same way, so that no run on another node commits later
    is cancelled                  it only looks for a result, since after a shutdown the next node must still run it

A stop cancels the run, and then asks `reconcile`. That stores a failure, or finds the result that came first.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial, wraps
from typing import Any, TypeAlias, overload

from perdure.adapters.runtime.invocation import as_json
from perdure.adapters.telemetry import logger
from perdure.adapters.tools import OutcomeUnknown, Tool, ToolContext, ToolError, Wait, check_function
from perdure.core.inputs import Report
from perdure.core.policy import check_seconds
from perdure.core.text import Json, dumps, loads, mend

Function: TypeAlias = Callable[..., Awaitable[Any]]
Work: TypeAlias = Callable[[Any], Awaitable[Json]]
"""Is given a connection, and returns `{"output": ...}` or `{"error": ...}`."""

DEFAULT_TIMEOUT = 30.0
FIRST_PAUSE = 0.05
LONGEST_PAUSE = 2.0
LOOK_SECONDS = 3.0
"""How long a cancelled run looks for a result. It is within the time that a tool has to wind up."""
STOPPED = "The call was stopped, and wrote nothing."
_MAX_MILLISECONDS = 2**31 - 1

_HAS_TABLE = "SELECT to_regclass('perdure_tool_results') IS NOT NULL"
_CREATE_TABLE = """
    SELECT pg_advisory_xact_lock(hashtext('perdure_tool_results'));
    CREATE TABLE IF NOT EXISTS perdure_tool_results (
        key text PRIMARY KEY,
        agent text NOT NULL,
        conversation text NOT NULL,
        tool text NOT NULL,
        result text,
        created_at timestamptz NOT NULL DEFAULT now()
    )
"""
_LIMIT_SILENCE = "SELECT set_config('idle_in_transaction_session_timeout', $1, true)"
_CLAIM = """
    INSERT INTO perdure_tool_results (key, agent, conversation, tool) VALUES ($1, $2, $3, $4)
    ON CONFLICT (key) DO NOTHING RETURNING true
"""
_READ = "SELECT result FROM perdure_tool_results WHERE key = $1"
_RECORD = "UPDATE perdure_tool_results SET result = $2 WHERE key = $1"


class ExactlyOnce(Tool):
    """Calling it calls the function, with a connection of the caller's."""

    has_effect = True

    def __init__(
        self,
        function: Function,
        *,
        pool: Callable[[Any], Any] | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        **terms: Any,
    ) -> None:
        check_function("pool", pool)
        check_seconds("timeout", timeout)
        signature = _without_connection(function)

        def call_of(context: ToolContext) -> _Call:
            chosen = pool(context.resources) if pool else context.resources
            return _Call(_checked_pool(chosen), context, self.name, timeout)

        @wraps(function)
        async def run(connection: ToolContext, **arguments: Any) -> Any:
            return await call_of(connection).output(partial(function, **arguments))

        async def reconcile(context: ToolContext) -> Report:
            return await call_of(context).stop()

        run.__signature__ = signature  # type: ignore[attr-defined]
        # The runtime's own timeout would settle the call without asking the database.
        super().__init__(run, idempotent=True, timeout=None, reconcile=reconcile, client=False, **terms)
        self._written = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._written(*args, **kwargs)


@overload
def exactly_once(function: Function, /) -> Tool: ...
@overload
def exactly_once(
    *,
    pool: Callable[[Any], Any] | None = ...,
    timeout: float = ...,
    name: str | None = ...,
    description: str | None = ...,
    parameters: Mapping[str, Any] | None = ...,
    needs_approval: bool | Callable[..., Any] = ...,
    wait_timeout: float | None = ...,
) -> Callable[[Function], Tool]: ...
def exactly_once(function: Function | None = None, /, **terms: Any) -> Any:
    """Make a tool of an async function that writes through its parameter `connection`. See `docs/exactly-once.md`."""
    return ExactlyOnce(function, **terms) if function else partial(ExactlyOnce, **terms)


def _without_connection(function: Function) -> inspect.Signature:
    """The signature in which `connection` asks for the context, which also hides it from the model."""
    if not inspect.iscoroutinefunction(function):
        raise TypeError(f"@exactly_once takes an `async def` function with no `yield`, not {function!r}.")
    signature = inspect.signature(function)
    parameters = dict(signature.parameters)
    if "connection" not in parameters:
        raise TypeError(f"{function!r} needs a parameter named `connection`, through which it makes its writes.")
    parameters["connection"] = parameters["connection"].replace(annotation=ToolContext)
    return signature.replace(parameters=list(parameters.values()))


def _checked_pool(pool: object) -> Any:
    import asyncpg  # not at import: start-up time is recovery time

    if not isinstance(pool, asyncpg.Pool):
        raise ToolError(
            f"Not run: this tool needs an asyncpg pool, and got {type(pool).__name__}. "
            "Have the agent's lifespan yield one, or pass pool= to pick it from what the lifespan yields."
        )
    return pool


class _TryAgain(Exception):
    """The transaction was cut off or lost a race. It may have committed."""


class _Call:
    def __init__(self, pool: Any, context: ToolContext, tool: str, timeout: float) -> None:
        self._pool = pool
        self._key = context.idempotency_key
        self._names = (context.agent, context.conversation, tool)
        self._timeout = timeout

    async def output(self, function: Function) -> Any:
        try:
            result = await self._result(function)
        except asyncio.CancelledError:
            result = await self._look()
            if "output" not in result:
                raise
        if "output" not in result:
            raise ToolError(result["error"])
        return result["output"]

    async def stop(self) -> Report:
        try:
            result = await self._store_failure({"error": STOPPED})
        except asyncio.CancelledError:
            result = await self._look()
            if not result:
                raise
        return Report("ok", result["output"]) if "output" in result else Report("error", error=result["error"])

    async def _result(self, function: Function) -> Json:
        limit = asyncio.timeout(self._timeout)
        try:
            async with limit:
                return await self._persist(partial(_run, function))
        except Exception as error:
            shown = "The call timed out, and wrote nothing." if limit.expired() else _shown(error)
            failure = {"error": shown}
            result = await self._store_failure(failure)
            if result is failure and not limit.expired():
                raise  # so that the log and the ledger have its own text
            return result

    async def _store_failure(self, failure: Json) -> Json:
        """Returns the result that counts, which is another if some run has committed."""
        while True:
            try:
                return await self._persist(partial(_give, failure))
            except Exception as error:
                if not _gave_up_waiting(error):
                    raise
            await asyncio.sleep(FIRST_PAUSE)

    async def _look(self) -> Json:
        with suppress(Exception):
            async with asyncio.timeout(LOOK_SECONDS):
                return await self._persist(_give_up)
        return {}

    async def _persist(self, work: Work) -> Json:
        """Try until Postgres has answered."""
        cancellations = _cancellations()
        pause = FIRST_PAUSE
        while True:
            try:
                return await self._transact(work)
            except _TryAgain as again:
                if _cancellations() > cancellations:  # a rollback that failed has taken the cancellation's place
                    raise asyncio.CancelledError from again
                logger.warning(
                    "the transaction of the tool %s will be tried again: %r", self._names[2], again.__cause__
                )
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE)

    async def _transact(self, work: Work) -> Json:
        try:
            connection = await self._pool.acquire()
        except Exception as error:
            raise _TryAgain from error
        try:
            if not await connection.fetchval(_HAS_TABLE):
                await connection.execute(_CREATE_TABLE)
            async with connection.transaction():
                return await self._find_or_do(connection, work)
        except Exception as error:
            if _is_lost(connection) or _is_passing(error):
                raise _TryAgain from error
            raise
        finally:
            with suppress(Exception):  # the pool drops a connection that it cannot reset
                await self._pool.release(connection)

    async def _find_or_do(self, connection: Any, work: Work) -> Json:
        # A node that freezes or vanishes here must not hold the key for ever.
        milliseconds = min(1 + int(1000 * self._timeout), _MAX_MILLISECONDS)
        await connection.execute(_LIMIT_SILENCE, str(milliseconds))
        if not await connection.fetchval(_CLAIM, self._key, *self._names):
            return _stored(await connection.fetchval(_READ, self._key))
        result = await work(connection)
        await connection.execute(_RECORD, self._key, dumps(result).decode())
        return result


async def _run(function: Function, connection: Any) -> Json:
    output = await function(connection=connection)
    if isinstance(output, Wait):
        raise ToolError("An exactly-once tool cannot wait. It wrote nothing.")
    if not connection.is_in_transaction():
        raise OutcomeUnknown("The tool ended its transaction itself.")
    return {"output": as_json(output)}


async def _give(result: Json, connection: Any) -> Json:
    return result


async def _give_up(connection: Any) -> Json:
    raise LookupError("The call has no result.")


def _stored(text: str | None) -> Json:
    if text is None:
        raise OutcomeUnknown("The tool committed its transaction itself, before it had a result.")
    result: Json = loads(text.encode())
    return result


def _shown(error: Exception) -> str:
    return mend(str(error)) if isinstance(error, ToolError) else f"The tool failed with {type(error).__name__}."


def _cancellations() -> int:
    task = asyncio.current_task()
    return task.cancelling() if task else 0


def _is_lost(connection: Any) -> bool:
    import asyncpg

    try:
        return bool(connection.is_closed())
    except asyncpg.InterfaceError:  # the pool has taken it back already
        return True


def _is_passing(error: Exception) -> bool:
    """A lost connection, a serialisation failure, a deadlock, or a server that is going down or coming up."""
    return str(getattr(error, "sqlstate", "")).startswith(("08", "40001", "40P01", "57P"))


def _gave_up_waiting(error: Exception) -> bool:
    """The pool's `command_timeout`, or the app's `lock_timeout` or `statement_timeout`, while a run holds the key."""
    return isinstance(error, TimeoutError) or getattr(error, "sqlstate", "") in ("55P03", "57014")
