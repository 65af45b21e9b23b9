"""Where data, checkpoints, models and adapters are kept. Only pods in the user's namespace ever open these."""

from typing import Annotated

from pydantic import StringConstraints

from oarlock.api.base import LocalReference, Model, Rule

_VOLUME = "pvc://[a-z0-9]([-a-z0-9.]*[a-z0-9])?(/[^[:cntrl:]]*)?"
_BUCKET = "s3://[A-Za-z0-9][-A-Za-z0-9._]*(/[^[:cntrl:]]*)?"
_HUB = "hf://[A-Za-z0-9][-A-Za-z0-9._]*(/[A-Za-z0-9_][-A-Za-z0-9._]*)?(@[-A-Za-z0-9._/]+)?"
_STAYS_INSIDE = Rule("!self.matches('/[.][.]?(/|$)')", "must not contain '.' or '..' as a folder")

StorageUri = Annotated[
    str,
    StringConstraints(max_length=1024),
    Rule(f"self.matches('^({_VOLUME}|{_BUCKET})$')", "must be pvc://CLAIM/PATH or s3://BUCKET/PREFIX"),
    _STAYS_INSIDE,
]
ModelUri = Annotated[
    str,
    StringConstraints(max_length=1024),
    Rule(
        f"self.matches('^({_HUB}|{_VOLUME}|{_BUCKET})$')",
        "must be hf://ORG/REPO[@REVISION], pvc://CLAIM/PATH or s3://BUCKET/PREFIX",
    ),
    _STAYS_INSIDE,
]


class Storage(Model):
    """A place on a volume or in S3."""

    uri: StorageUri
    """pvc://CLAIM/PATH or s3://BUCKET/PREFIX."""
    secret_ref: LocalReference | None = None
    """For S3, a Secret with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, as needed, AWS_ENDPOINT_URL and
    AWS_REGION."""


class ModelSource(Model):
    """A model's files: on Hugging Face, on a volume or in S3."""

    uri: ModelUri
    """hf://ORG/REPO[@REVISION], pvc://CLAIM/PATH or s3://BUCKET/PREFIX."""
    secret_ref: LocalReference | None = None
    """A Secret with HF_TOKEN for Hugging Face, or with the AWS_* keys for S3."""
