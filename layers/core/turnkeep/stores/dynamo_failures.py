"""Which of AWS's failures to try again, and how to report the rest."""

import random
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from turnkeep.errors import StorageUnavailable
from turnkeep.stores.dynamo_requests import read_item
from turnkeep.stores.protocol import ConditionFailed, Key

# Other traffic was in the way. The later ones are a cancelled transaction's reasons.
_CONTENTION = frozenset(
    {
        "TransactionInProgressException",
        "ProvisionedThroughputExceededException",
        "RequestLimitExceeded",
        "ThrottlingException",
        "TransactionConflictException",
        "ProvisionedThroughputExceeded",
        "ThrottlingError",
        "TransactionConflict",
    }
)

_MISSING = (
    "it does not exist in this account and region. "
    "Deploy the stack, or make it with --create or create()"
)
_DENIED = "access is denied. Check the permissions of the caller's role"
_UNKNOWN_CALLER = "the AWS credentials are wrong or have expired"
_LASTING_CAUSES = {
    "ResourceNotFoundException": _MISSING,
    "NoSuchBucket": _MISSING,
    "AccessDeniedException": _DENIED,
    "AccessDenied": _DENIED,
    "UnrecognizedClientException": _UNKNOWN_CALLER,
    "ExpiredTokenException": _UNKNOWN_CALLER,
    "InvalidAccessKeyId": _UNKNOWN_CALLER,
    "BucketAlreadyExists": "another account has that name. Choose another",
}


def code_of(error: ClientError) -> str:
    """AWS's name for a failure."""
    return error.response.get("Error", {}).get("Code", "")


def attempts(seconds: float) -> Iterator[None]:
    """Yield at once, then after random and growing pauses until the time is up."""
    deadline = time.monotonic() + seconds
    longest = 0.02
    yield
    while (left := deadline - time.monotonic()) > 0:
        time.sleep(min(left, random.uniform(0, longest)))
        longest = min(longest * 2, 0.5)
        yield


def contention(error: ClientError, keys: Sequence[Key]) -> str:
    """Name the contention that failed a request on `keys`. Any other failure is raised."""
    response: Any = error.response
    reasons = response.get("CancellationReasons") or [
        response["Error"] | {"Item": response.get("Item")}
    ]
    failed = [(at, reason) for at, reason in enumerate(reasons) if reason.get("Code") != "None"]
    if not failed:
        raise error
    # Only the first counts: behind a conflict, an earlier condition may be the one to report.
    at, reason = failed[0]
    code: str = reason.get("Code", "")
    if code in _CONTENTION:
        return code
    if code.startswith("ConditionalCheckFailed"):
        current = reason.get("Item")
        raise ConditionFailed(keys[at], read_item(current) if current else None) from None
    if code.startswith("Validation"):
        raise ValueError(f"DynamoDB refused the request: {reason.get('Message')}") from error
    raise error


@contextmanager
def reported(resource: str) -> Iterator[None]:
    """Turn botocore's errors into ours. AWS's own wording, which names the account, is left out."""
    try:
        yield
    except ClientError as error:
        code = code_of(error)
        cause = _LASTING_CAUSES.get(code)
        raise StorageUnavailable(
            f"{error.operation_name} failed on {resource}: {cause or 'AWS refused'} ({code}).",
            retryable=cause is None,
        ) from error
    except BotoCoreError as error:
        raise StorageUnavailable(f"Could not reach {resource}: {error}") from error
