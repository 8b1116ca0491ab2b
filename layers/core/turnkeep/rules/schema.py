"""The base of every model that reads a caller's input."""

from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from turnkeep.errors import InvalidRequest, TurnkeepError


class Schema(BaseModel):
    """Strict, frozen and closed to unknown fields. Built on first use, to start quickly."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate `data`, or raise an `InvalidRequest` that names the field at fault."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _explain(error) from None


def _explain(error: ValidationError) -> TurnkeepError:
    # Of a union's branches, the one that got furthest is the one that the caller meant.
    problems = error.errors(include_url=False, include_input=False)
    problem = max(problems, key=lambda e: (len(e["loc"]), not e["type"].endswith("_type")))
    if isinstance(cause := problem.get("ctx", {}).get("error"), TurnkeepError):
        return cause
    path = [part for part in problem["loc"] if not _names_a_branch(part)]
    param = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).lstrip(".") or None
    if problem["type"] == "extra_forbidden":
        return InvalidRequest(f"Unknown field `{param}`.", param=param)
    reason = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "model_type":
        reason = "Expected a JSON object"
    return InvalidRequest(f"`{param}`: {reason}." if param else f"{reason}.", param=param)


def _names_a_branch(part: str | int) -> bool:
    return isinstance(part, str) and ("[" in part or part in ("str", "constrained-str"))
