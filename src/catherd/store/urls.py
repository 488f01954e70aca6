"""The addresses of services, which hold passwords."""


def shown(url: str) -> str:
    """Without its user, password and options, even where they were typed unescaped."""
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{rest.rpartition('@')[2].partition('?')[0]}"
