"""What tenants, users, agents and sessions may be called, and where a session lives."""

import base64
import hashlib
import re
from dataclasses import dataclass

from turnkeep.errors import InvalidRequest
from turnkeep.rules import limits

DEFAULT = "default"

_NAME = re.compile(rf"[^/\x00-\x1f\x7f-\x9f\ud800-\udfff]{{1,{limits.NAME_LENGTH}}}")


def check_name(name: object, param: str) -> str:
    """Return `name` if it can name a tenant, a user, an agent or a session."""
    if isinstance(name, str) and _NAME.fullmatch(name) and name not in (".", ".."):
        return name
    raise InvalidRequest(
        f"`{param}` must be 1 to {limits.NAME_LENGTH} characters, with no `/` or control "
        "character, and not `.` or `..`.",
        param=param,
    )


def digest(*parts: str) -> str:
    """A 120-bit hash, to stand for text that must not be kept."""
    hashed = hashlib.sha256("\0".join(parts).encode()).digest()
    return base64.urlsafe_b64encode(hashed[:15]).decode()


@dataclass(frozen=True, slots=True)
class Address:
    """A session's full name. Ownership is part of it, so no query can forget the owner."""

    tenant: str
    user: str
    id: str

    def __post_init__(self) -> None:
        check_name(self.tenant, "tenant")
        check_name(self.user, "user")
        check_name(self.id, "id")

    @property
    def partition(self) -> str:
        """The partition key. Names hold no `/`, so no two addresses share one."""
        return f"s/{self.tenant}/{self.user}/{self.id}"

    @classmethod
    def from_partition(cls, partition: str) -> "Address":
        return cls(*partition.split("/")[1:])
