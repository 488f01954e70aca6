"""What a reply costs: by the user's own price, or else by the list that ships in genai-prices."""

from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Any

from catherd.models.base import Reply
from catherd.models.providers import PROVIDERS, is_free
from catherd.spec.models import ModelSettings, Price

FREE = Price(input=0, output=0)
ANTHROPIC_WRITE = 1.25  # times the price of input


def cost_of(reply: Reply, price: Price | None) -> float | None:
    if price is None:
        return None
    read, written = _cache_counts(reply)
    cost = (reply.input_tokens - read - written) * price.input + reply.output_tokens * price.output
    cost += read * (price.input if price.cached is None else price.cached)
    return (cost + written * (price.input if price.cache_write is None else price.cache_write)) / 1e6


def dearest(prices: Iterable[Price | None]) -> Price | None:
    """The most that a token can cost, which is what a budget reserves. Unknown if any price is."""
    known = list(prices)
    if None in known:
        return None
    return Price(
        input=max(max(p.input, p.cached or 0, p.cache_write or 0) for p in known if p),
        output=max(p.output for p in known if p),
    )


class Pricing:
    def __init__(self, settings: ModelSettings, own: Price | None = None) -> None:
        price = settings.price or own or (FREE if is_free(settings) else None)
        if price and price.cache_write is None and settings.provider == "anthropic":
            price = Price(**vars(price) | {"cache_write": price.input * ANTHROPIC_WRITE})
        self._price, self._listed = price, None if price else _look_up(settings)
        self._is_users = settings.price is not None
        self.most = dearest([self._listed_at(10**9) if self._listed else price])

    def cost(self, reply: Reply) -> float | None:
        """A provider's own figure holds, unless the user has set a price."""
        if reply.cost is not None and not self._is_users:
            return reply.cost
        return cost_of(reply, self._listed_at(reply.input_tokens) if self._listed else self._price)

    def _listed_at(self, prompt: int) -> Price | None:
        """A listed price can depend on the date, the hour and the length of the prompt."""
        listed = self._listed.get_prices(datetime.now(UTC))  # type: ignore[union-attr]

        def rate(name: str) -> float | None:
            if hasattr(found := getattr(listed, f"{name}_mtok", None), "tiers"):
                found = [found.base, *(tier.price for tier in found.tiers if prompt > tier.start)][-1]  # type: ignore[union-attr]
            return None if found is None else float(found)

        given, made = rate("input"), rate("output")
        if given is None or made is None:
            return None
        return Price(input=given, output=made, cached=rate("cache_read"), cache_write=rate("cache_write"))


def _cache_counts(reply: Reply) -> tuple[int, int]:
    read = min(reply.cached_tokens, reply.input_tokens)
    return read, min(reply.cache_write_tokens, reply.input_tokens - read)


def _look_up(settings: ModelSettings) -> Any:
    """The list is read from the installed package, and never fetched."""
    provider, url = PROVIDERS.get(str(settings.provider)), settings.base_url or ""
    if not provider or not (provider.prices or url.startswith("https://")):
        return None
    from genai_prices.data_snapshot import get_snapshot

    try:
        return get_snapshot().find_provider_model(str(settings.name), None, provider.prices, url)[1]
    except LookupError:
        return None
