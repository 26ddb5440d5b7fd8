"""`parity.json`: the last parity verdict, beside the bundle and tied to its hashes."""

import json
from datetime import datetime, timezone
from typing import Any

from pydantic import BaseModel, ValidationError

from deixis.runtime.atomic import replacing
from deixis.runtime.bundle import Bundle
from deixis.runtime.scores import without_nan

VERDICT = "parity.json"


class StoredVerdict(BaseModel):
    """The file holds all of the comparison's figures too."""

    bundle_digest: str
    provider: str
    date: str
    verdict: str
    questions: int
    tolerance: float
    stream: bool = False
    reuse: float = 0


def store_verdict(bundle: Bundle, provider: str, questions: str, details: dict[str, Any]) -> None:
    today = datetime.now(timezone.utc).date().isoformat()
    ties = {
        "bundle_digest": bundle.digest,
        "questions_digest": questions,
        "provider": provider,
        "date": today,
    }
    with replacing(bundle.folder / VERDICT) as partial:
        partial.write_text(json.dumps(without_nan(ties | details), indent=2) + "\n", encoding="utf-8")


def stored_verdict(bundle: Bundle) -> StoredVerdict | None:
    """None if there is none, or if it is another bundle's."""
    try:
        stored = StoredVerdict.model_validate_json((bundle.folder / VERDICT).read_bytes())
    except (OSError, ValidationError):
        return None
    return stored if stored.bundle_digest == bundle.digest else None
