"""A Python function as a tool."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from functools import cached_property, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar, overload

from turnkeep.rules.jsontext import well_formed
from turnkeep.tools.docstring import read_docstring
from turnkeep.tools.handler import lambda_handler
from turnkeep.tools.protocol import ToolContext, ToolError, ToolSpec
from turnkeep.tools.signature import Signature
from turnkeep.tools.specs import DEFAULT_TIMEOUT, check_tool

P = ParamSpec("P")
R = TypeVar("R")


class Tool(Generic[P, R]):
    """A function that a model may call. It can still be called as the function.

    The name, description and schema come from the function unless they are given. With
    `parameters`, a JSON Schema, the arguments reach the function as plain JSON values.
    An `idempotent` tool may be run again when a crash has lost its result.
    """

    def __init__(
        self,
        func: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        parameters: dict[str, Any] | None = None,
        idempotent: bool = False,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        if not callable(func):
            raise TypeError('A tool is made from a function. To name one, write `name="…"`.')
        update_wrapper(self, func, updated=())
        summary, self._notes = read_docstring(func)
        self.func = func
        self.name: str = getattr(func, "__name__", "") if name is None else name
        self.description = summary if description is None else description
        self._parameters = parameters
        self._idempotent = idempotent
        self._timeout = timeout
        check_tool(self.name, timeout)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.func(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"

    @cached_property
    def spec(self) -> ToolSpec:
        """What the model is told."""
        parameters = self._signature.schema() if self._parameters is None else self._parameters
        return ToolSpec(self.name, self.description, parameters, self._idempotent, self._timeout)

    def invoke(self, arguments: Any = None, context: ToolContext | None = None) -> Any:
        """Call the function with JSON values made into its hinted types, and return its value.

        `arguments` is a dict, or a lone value if the tool needs only one.
        """
        if not isinstance(arguments, Mapping):
            arguments = self._signature.name_lone(arguments)
        if self._parameters is None:
            arguments = self._signature.convert(arguments)
        call = self._signature.bind(arguments, context)
        result = self.func(*call.args, **call.kwargs)
        return _wait_for(result) if inspect.isawaitable(result) else result

    def run(self, arguments: dict[str, Any], context: ToolContext) -> str:
        """Run for a model: the result is text, and every failure is a `ToolError`."""
        try:
            result = self.invoke(arguments, context)
        except KeyboardInterrupt:
            raise
        except ToolError as error:
            raise ToolError(well_formed(str(error))) from error
        except BaseException as error:  # `sys.exit()` in a tool must not end the turn.
            raise ToolError(_summary(error)) from error
        try:
            return as_text(result)
        except Exception as error:
            raise ToolError(
                f"The tool ran, but its result cannot be written as JSON. {_summary(error)}"
            ) from error

    def handler(self, event: Any, context: object = None) -> dict[str, Any]:
        """This tool as a Lambda handler: `handler = my_tool.handler`."""
        return lambda_handler(self)(event, context)

    @cached_property
    def _signature(self) -> Signature:
        # Read late, so that a hint may name a class defined further down its file.
        return Signature(self.func, self.name, self._notes)


@overload
def tool(func: Callable[P, R], /) -> Tool[P, R]: ...


@overload
def tool(
    *,
    name: str | None = ...,
    description: str | None = ...,
    parameters: dict[str, Any] | None = ...,
    idempotent: bool = ...,
    timeout: float = ...,
) -> Callable[[Callable[P, R]], Tool[P, R]]: ...


def tool(func: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function a `Tool`: `@tool`, or `@tool(idempotent=True, timeout=5)`."""
    if func is None:
        return lambda decorated: Tool(decorated, **options)
    return Tool(func, **options)


def as_text(result: Any) -> str:
    """A result as the model sees it: a string as it is, and anything else as JSON."""
    if not isinstance(result, str):
        from pydantic_core import to_jsonable_python

        plain = to_jsonable_python(result, fallback=str, bytes_mode="base64")
        result = json.dumps(plain, ensure_ascii=False, separators=(",", ":"))
    return well_formed(result)


def _summary(error: BaseException) -> str:
    return well_formed(f"{type(error).__name__}: {error}".removesuffix(": "))


def _wait_for(awaitable: Awaitable[R]) -> R:
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    async def result() -> R:
        return await awaitable

    # On a thread of its own, since the caller's may already be running a loop.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, result()).result()
