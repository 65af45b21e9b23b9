"""What a router is told, and its limits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    model: str
    catalog: str | None = None
    """As engines report it."""
    share_prefix_cache: bool = False
    hold_seconds: float = 120
    """How long a request waits for an engine when none is ready."""
    retry_seconds: float = 2
    """The pause before an engine that failed is tried again, if there is no other."""
    stall_seconds: float = 120
    """How long a client may take to send its body, or go without reading."""
    max_requests: int = 20_000
    max_held_bytes: int = 1 << 30
    """Of request bodies, which are kept in case they have to be sent again."""
