"""Keeps a run harmless.

Every URL in a generated body becomes that of a mock, so the gateway looks up no name. Every command becomes `true`, so
the gateway starts no program that was named by chance.
"""

import os
import re
from typing import Any, cast

import schemathesis

MOCK = os.environ["MOCK_URL"]


def tamed(value: object) -> object:
    if isinstance(value, dict):
        return {
            key: "true" if key == "command" and isinstance(member, str) else tamed(member)
            for key, member in value.items()
        }
    if isinstance(value, list):
        return [tamed(item) for item in value]
    # A URL's parser skips white space, even inside the scheme.
    return MOCK if isinstance(value, str) and re.search(r"https?:", re.sub(r"\s", "", value), re.IGNORECASE) else value


@schemathesis.hook
def before_call(context: schemathesis.HookContext, case: schemathesis.Case[Any], kwargs: dict[str, Any]) -> None:
    case.body = cast(Any, tamed(case.body))
