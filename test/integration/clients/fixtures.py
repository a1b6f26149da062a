"""Shared fixtures of the SDK tests. The model has random weights, so only constrained output is predictable."""

import os
import uuid
from typing import Literal

from pydantic import BaseModel, ConfigDict

URL = os.environ["REPRISE_URL"]
KEY = os.environ["REPRISE_API_KEY"]
CITIES = ("Oslo", "Lima")
QUESTION = [{"role": "user", "content": "Where?"}]
OVERLONG_MESSAGES = [{"role": "user", "content": "x" * 10_000}]


class Trip(BaseModel):
    model_config = ConfigDict(extra="forbid")
    city: Literal["Oslo", "Lima"]


def create_unique_document():
    """Returns over 600 tokens that no other test sends."""
    return uuid.uuid4().hex + " lorem ipsum" * 50
