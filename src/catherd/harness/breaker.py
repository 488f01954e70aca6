"""The harness's name for the breakers that agents and models share."""

from catherd.models.breaker import Breakers

__all__ = ["Breakers"]
