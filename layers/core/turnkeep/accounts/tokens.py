"""User tokens that an API key mints: signed, and stored nowhere."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from turnkeep.accounts import keys
from turnkeep.accounts.cache import Clock
from turnkeep.accounts.caller import AgentNames, Caller, check_token_user
from turnkeep.accounts.records import Records, tenant_partition
from turnkeep.errors import InvalidRequest, Unauthorized
from turnkeep.rules.names import DEFAULT, check_name
from turnkeep.rules.schema import Schema
from turnkeep.stores.protocol import Store

ISSUER = "turnkeep"
DEFAULT_TTL_SECONDS = 3600
MAX_TTL_SECONDS = 30 * 86_400

# API Gateway takes 10 KB of headers in all.
_MAX_LENGTH = 8192
_ALGORITHM = "HS256"
_SECRET = "secret"


class TokenRequest(Schema):
    """What a token is to allow. Without `user`, it is for a new anonymous visitor."""

    user: str | None = None
    agents: AgentNames = Field(default_factory=lambda: [DEFAULT])
    ttl_seconds: Annotated[int, Field(ge=1, le=MAX_TTL_SECONDS)] = DEFAULT_TTL_SECONDS
    manage: bool = False


@dataclass(frozen=True, slots=True)
class MintedToken:
    """A token and what it allows. `expires_at` is in epoch seconds."""

    token: str = field(repr=False)
    user: str
    agents: list[str]
    manage: bool
    expires_at: int


class Tokens:
    """Mints and checks tokens, each signed with a secret of its tenant's."""

    def __init__(self, store: Store, clock: Clock = time.time) -> None:
        self._records: Records[dict[str, Any]] = Records(store, "", dict, clock)
        self._clock = clock

    def mint(
        self,
        caller: Caller,
        user: str | None = None,
        agents: Sequence[str] = (DEFAULT,),
        ttl_seconds: int = DEFAULT_TTL_SECONDS,
        manage: bool = False,
    ) -> MintedToken:
        """A token for a user, or for a new anonymous visitor, of an API key's tenant."""
        import jwt

        caller.require_key("mint tokens")
        names = agents if isinstance(agents, str) else list(agents)
        asked = TokenRequest.parse({"agents": names, "ttl_seconds": ttl_seconds, "manage": manage})
        user = f"visitor-{secrets.token_hex(12)}" if user is None else check_token_user(user)
        expires_at = int(self._clock()) + asked.ttl_seconds
        claims = {
            "iss": ISSUER,
            "aud": caller.tenant,
            "sub": user,
            "exp": expires_at,
            "key": caller.key_id,
            "agents": asked.agents,
            "manage": asked.manage,
        }
        secret = self._secret(caller.tenant, caller.key_id) or self._first_secret(caller.tenant)
        token = jwt.encode(claims, secret, _ALGORITHM)
        if len(token) > _MAX_LENGTH:
            raise InvalidRequest(
                "The token would not fit in a header. Name fewer agents.", param="agents"
            )
        return MintedToken(token, user, asked.agents, asked.manage, expires_at)

    def verify(self, token: str, claimed: Mapping[str, Any]) -> Caller:
        """The caller of a token whose unchecked claims are `claimed`. Expiry is not checked."""
        tenant = check_name(claimed.get("aud"), "aud")
        secret = self._secret(tenant, claimed.get("key"))
        if secret is None:
            raise Unauthorized("The token was not minted here.")
        claims = signed_claims(token, secret, [_ALGORITHM])
        return Caller(
            tenant,
            claims["sub"],
            by_token=True,
            agents=tuple(claims["agents"]),
            manage=claims["manage"],
        )

    def _secret(self, tenant: str, key_id: object) -> str | None:
        """The tenant's secret, if it has one yet, for a key that is still valid."""
        names = [_SECRET, f"{keys.KIND}/{check_name(key_id, 'key')}"]
        secret, key = self._records.get_many(tenant_partition(tenant), names)
        if key is None:
            raise Unauthorized("The API key behind this token is unknown or was revoked.")
        return None if secret is None else str(secret["secret"])

    def _first_secret(self, tenant: str) -> str:
        made = {"secret": secrets.token_urlsafe(32)}
        return str(self._records.setdefault(tenant_partition(tenant), _SECRET, made)["secret"])


def signed_claims(token: str, key: Any, algorithms: list[str]) -> dict[str, Any]:
    """A token's claims, if `key` signed them.

    Its issuer and audience chose the key, and its times are checked against our own clock.
    """
    import jwt

    return jwt.decode(
        token,
        key,
        algorithms,
        options={
            "verify_aud": False,
            "verify_exp": False,
            "verify_nbf": False,
            "verify_iat": False,
        },
    )
