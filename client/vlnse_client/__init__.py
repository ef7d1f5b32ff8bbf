"""The light client for vlnse-server."""

from vlnse_client.answers import Decision, Description, Limits, Member, OutputSpec, PartSpec
from vlnse_client.async_client import AsyncClient, AsyncEpisode
from vlnse_client.client import Client, Episode
from vlnse_client.errands import Errand, Goal, Understanding
from vlnse_client.errors import (
    BundleMismatch,
    DeadlineExceeded,
    InvalidInput,
    ModelFailure,
    ServerFull,
    Unauthenticated,
    Unavailable,
    UsageError,
    VlnseError,
)
from vlnse_client.frames import heading_from_quaternion, observation_from_pose
from vlnse_client.observation import Candidate, Object, Observation, Part
from vlnse_client.plans import Destination, Plan

__version__ = "0.3.0.dev0"
__all__ = [
    "AsyncClient",
    "AsyncEpisode",
    "BundleMismatch",
    "Candidate",
    "Client",
    "DeadlineExceeded",
    "Decision",
    "Description",
    "Destination",
    "Episode",
    "Errand",
    "Goal",
    "InvalidInput",
    "Limits",
    "Member",
    "ModelFailure",
    "Object",
    "Observation",
    "OutputSpec",
    "Part",
    "PartSpec",
    "Plan",
    "ServerFull",
    "Unauthenticated",
    "Unavailable",
    "Understanding",
    "UsageError",
    "VlnseError",
    "heading_from_quaternion",
    "observation_from_pose",
]
