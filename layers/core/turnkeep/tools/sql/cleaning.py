"""Taking the SQL out of what a model wrote. This is tidying: the database does the guarding."""

import re

_STARTS_AS_SQL = re.compile(r"(?:SELECT|WITH|VALUES)\b|--|/\*|\(", re.IGNORECASE)
_FENCED = re.compile(r"```(?:[\w-]*sql\w*\b|postgres\b)?(.*?)(?:```|\Z)", re.IGNORECASE | re.DOTALL)
_LABEL = re.compile(
    r"^[ *]{0,8}(?:(?:My|Postgre)?SQL(?:ite)? ?(?:Query)?|Query)\*{0,2} ?[:：](?:\*\*)?",
    re.IGNORECASE | re.MULTILINE,
)
_AFTERWARDS = re.compile(r"^(?:SQLResult|Answer):", re.MULTILINE)
_LAST_SEMICOLON = re.compile(r";\s*(?:--[^\n';]*)?\Z")


def clean_sql(text: str) -> str:
    """Remove code fences, labels such as `SQLQuery:`, an imagined result and the last `;`."""
    sql = text.strip()
    if not _is_bare(sql) and (fenced := _FENCED.search(sql)):
        sql = fenced[1].strip()
    if not _is_bare(sql):
        sql = _LABEL.split(sql, maxsplit=1)[-1].strip()
    # After an odd number of quotes, a label is part of a string.
    if (end := _AFTERWARDS.search(sql)) and sql.count("'", 0, end.start()) % 2 == 0:
        sql = sql[: end.start()].strip()
    if sql.startswith("`") and sql.endswith("`"):
        sql = sql[1:-1].strip()
    return _LAST_SEMICOLON.sub("", sql).strip()


def _is_bare(text: str) -> bool:
    # "With this query: …" starts as SQL does, and is told apart by the fence that follows.
    return bool(_STARTS_AS_SQL.match(text)) and "\n```sql" not in text
