"""An object that runs tools by name, as `ChatSession(tool_executor=…)` takes."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from turnkeep.errors import InvalidRequest
from turnkeep.tools.arguments import check_schema
from turnkeep.tools.function import Tool
from turnkeep.tools.protocol import Runnable
from turnkeep.tools.specs import by_name, check_tool


class ToolExecutor(Protocol):
    """Runs tools by name.

    It also needs `list_tools()`, returning schemas in Chat Completions form, unless the session's
    `tools` gives them.
    """

    def execute(self, name: str, arguments: dict[str, Any], /) -> Any:
        """Run one call and return its result. An exception is shown to the model."""


def executor_tools(
    executor: ToolExecutor, schemas: Iterable[Mapping[str, Any]] | None = None
) -> list[Runnable]:
    """One tool for each of `schemas`, or else for each that the executor lists."""
    if not callable(getattr(executor, "execute", None)):
        raise InvalidRequest(
            "`tool_executor` needs a method `execute(name, arguments)`.", param="tool_executor"
        )
    if not (schemas := list(schemas or ())):
        if not hasattr(executor, "list_tools"):
            raise InvalidRequest(
                "Give `tool_executor` a method `list_tools()`, or pass its schemas as `tools`.",
                param="tool_executor",
            )
        schemas = executor.list_tools()
    tools = (_adapt(executor, schema, f"tools[{n}]") for n, schema in enumerate(schemas))
    return list(by_name(tools).values())


def _adapt(executor: ToolExecutor, schema: object, param: str) -> Runnable:
    described = schema.get("function", schema) if isinstance(schema, Mapping) else None
    if not isinstance(described, Mapping) or "name" not in described:
        raise InvalidRequest(
            f'`{param}` must be {{"type": "function", "function": {{"name": …}}}}.', param=param
        )
    name = described["name"]
    parameters = described.get("parameters") or {"type": "object", "properties": {}}
    check_tool(name)
    check_schema(parameters, f"{param}.parameters")
    return Tool(
        lambda **arguments: executor.execute(name, arguments),
        name=name,
        description=described.get("description") or "",
        parameters=parameters,
    )
