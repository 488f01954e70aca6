"""Variables kept outside the environment: in a folder of mounted files, or in Vault."""

import json
import ssl
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Mapping
from pathlib import Path

from catherd.spec.errors import UsageError
from catherd.spec.text import read_text

TIMEOUT = 10.0


def secrets(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The variables of each place that CATHERD_SECRETS lists. A later place wins."""
    found: dict[str, str] = {}
    for place in filter(None, map(str.strip, env["CATHERD_SECRETS"].split(","))):
        if place.startswith("vault:"):
            found |= _from_vault(place.removeprefix("vault:").strip("/"), {**found, **env})
        else:
            found |= _from_files(folder / Path(place).expanduser())
    return found


def _from_files(folder: Path) -> dict[str, str]:
    try:
        # Kubernetes keeps its own dotted folders beside the files.
        files = [path for path in folder.iterdir() if not path.name.startswith(".") and path.is_file()]
    except OSError as error:
        raise UsageError(f"cannot read the secrets folder {folder}: {error.strerror}") from None
    return {path.name: read_text(path).rstrip("\r\n") for path in files}


class _NoRedirect(urllib.request.HTTPRedirectHandler):
    """The token goes to VAULT_ADDR and nowhere else."""

    def redirect_request(self, *_: object, **__: object) -> None:
        return None


def _from_vault(path: str, env: Mapping[str, str]) -> dict[str, str]:
    """Read one secret of a version 2 key-value engine, named as `vault kv get` names it."""
    address, token = env.get("VAULT_ADDR", "").strip().rstrip("/"), env.get("VAULT_TOKEN", "").strip()
    mount, _, name = path.partition("/")
    if not name:
        raise UsageError(f"CATHERD_SECRETS should name a secret as vault:MOUNT/PATH, not vault:{path}")
    if not address.startswith(("https://", "http://")) or not token or not token.isprintable():
        raise UsageError("to read secrets from Vault, set VAULT_ADDR to its https:// address, and VAULT_TOKEN")
    headers = {"X-Vault-Token": token}
    if namespace := env.get("VAULT_NAMESPACE"):
        headers["X-Vault-Namespace"] = namespace
    url = f"{address}/v1/{urllib.parse.quote(f'{mount}/data/{name}')}"
    try:
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=env.get("VAULT_CACERT")))
        opener = urllib.request.build_opener(tls, _NoRedirect)
        with opener.open(urllib.request.Request(url, headers=headers), timeout=TIMEOUT) as reply:  # noqa: S310
            data = json.load(reply)["data"]["data"]
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in data.items()}
    except urllib.error.HTTPError as error:
        error.close()
        known = {403: "the token is not allowed to", 404: "there is no such secret", 503: "it is sealed or down"}
        reason = known.get(error.code, f"it answered {error.code}")
    except OSError as error:
        reason = str(getattr(error, "reason", error))
    except ValueError, LookupError, TypeError, AttributeError:
        reason = "the answer is not that of a version 2 key-value engine"
    raise UsageError(f"cannot read {path} from Vault at {address}: {reason}")
