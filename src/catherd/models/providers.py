"""The providers by their short names: each is a wire, an address and the usual variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from catherd.models.base import Model
from catherd.spec import code
from catherd.spec.errors import UsageError, describe, unknown
from catherd.spec.models import ModelSettings

Env = Mapping[str, str]


@dataclass(frozen=True)
class Provider:
    wire: str
    url: str | None = None
    url_variable: str = ""
    key_variables: tuple[str, ...] = ()
    is_hosted: bool = True  # at its own address it needs a key
    prices: str | None = None  # its name in genai-prices


_OPENAI = Provider(
    "responses:Responses", "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",), prices="openai"
)
PROVIDERS = {
    "local": Provider("local:Local"),
    "openai": _OPENAI,
    "openai-chat": replace(_OPENAI, wire="chat:OpenAIChat"),
    "openai-compatible": Provider("chat:Chat", is_hosted=False),
    "anthropic": Provider(
        "anthropic:Anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY",),
        prices="anthropic",
    ),
    "azure": Provider("chat:Azure", None, "AZURE_OPENAI_ENDPOINT", ("AZURE_OPENAI_API_KEY",), prices="azure"),
    "deepseek": Provider("chat:Chat", "https://api.deepseek.com", "", ("DEEPSEEK_API_KEY",), prices="deepseek"),
    "gemini": Provider(
        "chat:Chat",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        prices="google",
    ),
    "openrouter": Provider(
        "chat:Chat", "https://openrouter.ai/api/v1", "", ("OPENROUTER_API_KEY",), prices="openrouter"
    ),
    "qwen": Provider("chat:Chat", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1", "", ("DASHSCOPE_API_KEY",)),
    "litellm": Provider(
        "chat:Chat", "http://127.0.0.1:4000", "LITELLM_PROXY_API_BASE", ("LITELLM_PROXY_API_KEY",), False
    ),
    "llama-server": Provider("chat:Chat", "http://127.0.0.1:8080/v1", "", ("LLAMA_API_KEY",), False),
    "ollama": Provider("ollama:Ollama", "http://127.0.0.1:11434", "OLLAMA_HOST", ("OLLAMA_API_KEY",), False),
    "vllm": Provider("chat:Chat", "http://127.0.0.1:8000/v1", "", ("VLLM_API_KEY",), False),
}


def completed(settings: ModelSettings, env: Env) -> ModelSettings:
    """Fill in the provider's own address and key. Raises UsageError."""
    name = str(settings.provider)
    if settings.guided and name not in ("local", "llama-server", "ollama"):
        raise UsageError("only the providers local, llama-server and ollama can be `guided`")
    if name == "local" or ":" in name:
        return settings
    if name not in PROVIDERS:
        raise UsageError(unknown("provider", name, PROVIDERS))
    provider = PROVIDERS[name]
    # An address that was set and is empty must not send the prompt to the provider's own.
    url = (env.get(provider.url_variable) or provider.url) if settings.base_url is None else settings.base_url
    key = next(filter(None, (settings.api_key, *map(env.get, provider.key_variables))), "").strip()
    if not url:
        raise UsageError(f"provider '{name}' needs " + " or ".join(filter(None, ("`base_url`", provider.url_variable))))
    if not settings.name and name != "llama-server":
        raise UsageError(f"provider '{name}' needs the `name` of a model, as in {name}:NAME")
    if not key and provider.is_hosted and provider.url in (url, None) and not settings.headers:
        raise UsageError(f"{provider.key_variables[0]} is not set; set it in the environment or in .env")
    if name == "ollama" and "://" not in url:  # OLLAMA_HOST is often a bare host
        url = f"http://{url}" if ":" in url.rpartition("]")[2] else f"http://{url}:11434"
    if name in ("llama-server", "vllm", "openai", "openai-chat") and re.fullmatch(r"https?://[^/?]+/?", url):
        url = url.rstrip("/") + "/v1"  # these servers print their address without it
    return replace(settings, name=settings.name or name, base_url=url, api_key=key or None)


def make(settings: ModelSettings, folder: Path) -> Model:
    name = str(settings.provider)
    if ":" in name:
        return _users_own(settings)
    module, _, wire = PROVIDERS[name].wire.partition(":")
    kind = getattr(import_module(f"catherd.models.{module}"), wire)
    model: Any = kind(settings, folder) if name == "local" else kind(settings)
    if name in ("llama-server", "ollama") and settings.guided is not False:
        from catherd.models.guided import Guided

        model = Guided(model, if_needed=name == "ollama" and not settings.guided)
    return model  # type: ignore[no-any-return]


def is_free(settings: ModelSettings) -> bool:
    """Whether the weights run on this machine. A proxy here may well pass calls on to a model that costs."""
    if settings.provider not in ("ollama", "llama-server", "vllm"):
        return settings.provider == "local"
    is_here = urlsplit(settings.base_url or "").hostname in ("localhost", "127.0.0.1", "::1")
    return is_here and not str(settings.name).endswith("cloud")


def _users_own(settings: ModelSettings) -> Model:
    try:
        model = code.find(settings.provider)(settings)
    except Exception as error:
        raise UsageError(str(error) if isinstance(error, ValueError | UsageError) else describe(error)) from None
    if not hasattr(model, "complete"):
        raise UsageError(f"{settings.provider} has no method `complete`")
    return model  # type: ignore[no-any-return]
