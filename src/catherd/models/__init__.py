"""Adapters to models. These names are all that a provider of your own needs."""

from catherd.models.base import Delta, Model, ModelError, Prompt, Reply, Request, ToolCall, ToolResult

__all__ = ["Delta", "Model", "ModelError", "Prompt", "Reply", "Request", "ToolCall", "ToolResult"]
