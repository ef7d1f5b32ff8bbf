"""Every limit, on one request and on a server. Describe reports them, and docs/serving.md explains them."""

import math
from dataclasses import dataclass

from vlnse.base.errors import InputError

SMALL_REQUEST_BYTES = 64 * 1024  # every episode has room of its own for one of these
WINDOW_BYTES = 128 * 1024  # that a client may send ahead on a stream, beyond the message being read


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_candidates: int = 64  # no R2R viewpoint has more than 13
    max_instruction_chars: int = 8192
    max_id_chars: int = 256
    max_picture_pixels: int = 8192 * 4096
    max_steps: int = 256
    # The rest hold only in a server.
    memory_mb: int | None = None  # for the whole server; None takes 90% of the container's or machine's
    max_episodes: int = 1024
    max_queue: int = 256  # starts that wait for the runtime; an episode never has two steps waiting
    max_queue_seconds: float = 10.0  # that those starts are expected to take
    max_message_bytes: int = 4 * 2**20  # 64 candidates and a panorama, 2,048 wide, are 0.8 MB
    max_picture_message_bytes: int = 32 * 2**20  # in its place, where the bundle has an encoder
    idle_seconds: float = 600.0
    start_seconds: float = 10.0  # between opening a stream and sending its Start
    piece_seconds: float = 20.0  # between the pieces of a request, for which memory is set aside
    hang_seconds: float = 15.0  # in which work is running and none ends
    drain_seconds: float = 25.0  # within Kubernetes' default of 30 before it kills
    # With several workers, `max_episodes` and `max_queue` are one worker's, and `memory_mb` is for them all.
    workers: int = 1
    gpu_sharers: int = 1  # the workers on this one's GPU
    shares_weights: bool = False  # whether the workers hold one copy of them

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            # Nothing is past a limit of NaN, and older typers let it by.
            if isinstance(value, float) and math.isnan(value):
                raise InputError(f"--{name.replace('_', '-')} must be a number, not nan.")
