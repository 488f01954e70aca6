"""What the loop knows of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import msgspec

from catherd.spec.errors import Failure
from catherd.spec.schema import Json
from catherd.spec.values import encode

BYTES_PER_TOKEN = 3  # on the safe side for prose, code and JSON
TURN_TOKENS = 12
QUOTE = "x-quote"  # in the schema of a move, it marks a field whose choices are the sentences of a text
_DIGITS, _ABOVE_ASCII = b"0123456789", bytes(range(128, 256))


class ModelError(Failure):
    """A `transient` error is tried again. A `bad_request` says nothing about the model's health."""

    def __init__(
        self, message: str, *, transient: bool = False, retry_after: float | None = None, bad_request: bool = False
    ) -> None:
        super().__init__("model_error", message)
        self.transient, self.retry_after, self.bad_request = transient, retry_after, bad_request


class Attachment(msgspec.Struct, frozen=True):
    """An image or a PDF."""

    name: str
    media_type: str
    data: str  # base64
    tokens: int  # a guess

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class Prompt(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the harness says to the model."""

    text: str
    files: tuple[Attachment, ...] = ()


class ToolCall(msgspec.Struct):
    name: str
    arguments: Any  # an object, or whatever the model sent in its place
    id: str = ""


class Reply(msgspec.Struct, omit_defaults=True):
    text: str = ""
    calls: list[ToolCall] = []
    cut: bool = False  # by the token limit
    input_tokens: int = 0  # the whole prompt, cached or not
    output_tokens: int = 0
    cached_tokens: int = 0  # read from the provider's prompt cache
    cache_write_tokens: int = 0
    cost: float | None = None
    model: str = ""
    opaque: Any = None  # sent back unchanged, and only to the model that issued it
    passed_over: list[str] = []  # the models before this one in its chain, each with why it did not answer


class ToolResult(msgspec.Struct, frozen=True):
    id: str
    name: str
    text: str
    ok: bool


class Offer(msgspec.Struct, frozen=True, eq=False):
    """A tool, as the model sees it. It is hashed by identity, so that a wire can keep its form of it."""

    name: str
    description: str
    parameters: Json


class Delta(msgspec.Struct, frozen=True):
    """A piece of a reply that is still being written. `restart` voids the pieces before it."""

    part: Literal["text", "thinking", "arguments", "restart"]
    text: str = ""
    tool: str = ""  # whose arguments these are


Listener = Callable[[Delta], None]
Turn = Prompt | Reply | ToolResult


@dataclass
class Conversation:
    """Only ever appended to, with a fixed system prompt and fixed tools, as prompt caches need."""

    system: str
    tools: Sequence[Offer]
    turns: list[Turn] = field(default_factory=list)
    _rendered: dict[object, list[Any]] = field(default_factory=dict)

    def rendered(self, owner: object, render: Callable[[Turn], Any]) -> list[Any]:
        """The turns in one wire's form. Each is rendered once, so a long task does not slow down."""
        done = self._rendered.setdefault(owner, [])
        done += map(render, self.turns[len(done) :])
        return done

    def once(self, key: object, make: Callable[[], Any]) -> Any:
        """Something that follows from the system prompt and the tools alone."""
        if key not in self._rendered:
            self._rendered[key] = [make()]
        return self._rendered[key][0]

    def estimate(self) -> int:
        """The size of the prompt in tokens: the provider's last count, and a guess at what came after."""
        tokens = 0
        for turn in reversed(self.turns):
            if isinstance(turn, Reply) and turn.input_tokens:
                return tokens + turn.input_tokens + turn.output_tokens + TURN_TOKENS
            if isinstance(turn, Prompt):
                tokens += estimate(turn.text) + sum(file.tokens for file in turn.files)
            else:
                tokens += estimate(turn)
        return tokens + estimate(self.system) + estimate(self.tools) + 4 * TURN_TOKENS * len(self.tools)


@dataclass
class Request:
    conversation: Conversation
    max_tokens: int | None = None
    # The calls that make sense now, each with its narrowed schema, for a model that can constrain its decoding.
    moves: Callable[[], dict[str, Json]] = dict
    listen: Listener | None = None  # given the pieces of the reply, by a model that can stream
    eager: bool = False  # work starts on those pieces, so the provider should not hold any back


class Model(Protocol):
    """A model may also have a `price`, a `max_tokens`, a `window` and an async `close`."""

    name: str

    async def complete(self, request: Request) -> Reply:
        """One reply. Raises ModelError."""


def estimate(value: Any) -> int:
    """Many tokenizers give each digit a token of its own, and know other scripts less well than Latin."""
    data = encode(value)
    digits, foreign = (len(data) - len(data.translate(None, kind)) for kind in (_DIGITS, _ABOVE_ASCII))
    return (len(data) - digits + foreign) // BYTES_PER_TOKEN + digits + TURN_TOKENS
