"""Two tools. Serve them with `turnkeep serve --tools examples/tools/app.py`, or as one Lambda."""

from datetime import date, timedelta
from typing import Literal

from turnkeep import ToolContext, ToolError, tool
from turnkeep.tools import lambda_handler


@tool(idempotent=True, timeout=5)
def delivery_date(ordered: date, speed: Literal["standard", "express"] = "standard") -> date:
    """Work out when an order arrives. Nothing moves at weekends.

    Args:
        ordered: The day of the order.
        speed: Standard takes five working days, and express one.
    """
    if ordered.year < 2020:
        raise ToolError("The shop opened in 2020. Ask the user for the date again.")
    day, days_left = ordered, 5 if speed == "standard" else 1
    while days_left:
        day += timedelta(days=1)
        days_left -= day.weekday() < 5
    return day


@tool(idempotent=True)
def who_am_i(context: ToolContext) -> dict[str, str]:
    """Get the signed-in user's id."""
    return {"user": context.user}


handler = lambda_handler(delivery_date, who_am_i)
