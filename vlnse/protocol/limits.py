"""Limits on one request."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class RequestLimits:
    max_candidates: int = 64  # no R2R viewpoint has more than 13
    max_instruction_chars: int = 8192
    max_id_chars: int = 256
    max_picture_pixels: int = 8192 * 4096
    max_steps: int = 256
