"""Examples to token sequences, each token with whether it is learned."""

import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, NamedTuple

from shardwise.train.data.batching import batched
from shardwise.train.data.chat import ChatFormat
from shardwise.train.data.examples import Completion, Conversation, Example, Text
from shardwise.train.data.messages import as_json, has_reasoning
from shardwise.train.data.rows import DataWarnings, Origin, quoted
from shardwise.train.data.token_rows import Tokens

# A tokenizer needs about a hundred bytes per character, so it is given long text in pieces and batches.
_PIECE_CHARS = 1 << 15
_BATCH_CHARS = 1 << 18
_CONTEXT_CHARS = 64
# The last place in a piece where tokenizers split anyway: before a space or, in scripts without them, after a line.
_CUTS = (re.compile(r".*\S(?= )", re.DOTALL), re.compile(r".*\n(?=\S)", re.DOTALL))
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f\x7f]")
_COMBINING_ACCENT = re.compile("[\u0300-\u036f\u3099\u309a]")
_DEFAULT_WINDOW = 2048
_MOST_FORMATS = 64


@dataclass(frozen=True)
class Lengths:
    """The most tokens in a sequence."""

    asked: int | None
    """By --seq-len, which allows rows to be truncated."""
    positions: int | None
    """That the model has. A row past them is refused, unless a length was asked for."""

    @property
    def window(self) -> int:
        """Of plain text."""
        return self.asked or min(self.positions or _DEFAULT_WINDOW, _DEFAULT_WINDOW)

    @property
    def row(self) -> int:
        return self.asked or self.positions or sys.maxsize


class Sequence(NamedTuple):
    ids: list[int]
    learned: list[bool]


@dataclass(frozen=True)
class _Piece:
    text: str
    learned: bool
    context: str  # the text just before this piece, in the same example


@dataclass(frozen=True)
class _End:
    """Follows an example's pieces."""


@dataclass(frozen=True)
class _Start:
    """Precedes an example's pieces."""

    origin: Origin
    windowed: bool  # plain text goes on in another sequence
    add_bos: bool
    add_eos: bool


_Event = _Start | _Piece | _End | Tokens


class Encoder:
    """Pieces end where learning starts or stops, so no token is part prompt and part answer: a prompt gets the tokens
    that it will have at generation time. Elsewhere the tokens are those of the text as a whole."""

    def __init__(self, tokenizer: Any, lengths: Lengths, warnings: DataWarnings, today: date | None = None) -> None:
        self._tokenizer = tokenizer
        self._lengths = lengths
        self._today = today or date.today()
        self._vocabulary = len(tokenizer)
        self._warnings = warnings
        self._formats: dict[str, ChatFormat] = {}
        self._stops: dict[str, None] = {}
        bare, framed = self._encode(["a"])[0], tokenizer("a")["input_ids"]
        self._bos: list[int] = framed[: framed.index(bare[0])] if bare else []
        self._eos: list[int] = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    @property
    def stop_tokens(self) -> list[int]:
        """Those that end the assistant's turns in the conversations so far, and in any that a user may hold later."""
        return self._tokenizer.convert_tokens_to_ids(list(self._stops))

    def sequences(self, examples: Iterable[Example]) -> Iterator[Sequence]:
        """The first token of each is not learned, and another is."""
        ids: list[int] = []
        learned: list[bool] = []
        window = self._lengths.window
        for event, new_ids in self._encoded(event for example in examples for event in self._events(example)):
            if isinstance(event, Tokens):
                yield from self._last_sequence(event.origin, event.ids.tolist(), event.learned.tolist(), 0)
                continue
            if isinstance(event, _Start):
                start, ids, learned, windows = event, [], [], 0
                continue
            if isinstance(event, _End):
                new_ids = self._eos if start.add_eos and ids[-1:] != self._eos else []
            elif start.add_bos and not ids and new_ids[: len(self._bos)] != self._bos:
                ids, learned = list(self._bos), [False] * len(self._bos)
            if start.windowed or len(ids) <= self._lengths.row:
                ids += new_ids
                learned += [isinstance(event, _End) or event.learned] * len(new_ids)
            if start.windowed:
                # A window starts on the last token of the one before, so that every token is predicted once.
                starts = range(0, len(ids) - window, window - 1)
                yield from (_sequence(ids, learned, first, window) for first in starts)
                windows += len(starts)
                ids, learned = ids[len(starts) * starts.step :], learned[len(starts) * starts.step :]
            if isinstance(event, _End):
                yield from self._last_sequence(start.origin, ids, learned, windows)

    def prompt(self, example: Completion | Conversation) -> list[int]:
        """The tokens after which a model is to answer."""
        if isinstance(example, Conversation):
            chat = self._chat_format(example)
            text, add_bos = chat.prompt(example), chat.is_plain
        else:
            text, add_bos = example.prompt, True
        events = self._framed(_Start(example.origin, windowed=False, add_bos=add_bos, add_eos=False), [([text], False)])
        ids = [token for _, tokens in self._encoded(events) for token in tokens]
        return self._bos + ids if add_bos and ids[: len(self._bos)] != self._bos else ids

    def _last_sequence(self, origin: Origin, ids: list[int], learned: list[bool], windows: int) -> Iterator[Sequence]:
        most = self._lengths.row
        sequence, limit = _sequence(ids, learned, 0, most), f"--seq-len {most}"
        if len(ids) > most and not self._lengths.asked:
            raise origin.error(
                f"this row has more tokens than the {most:,} positions that the model has. Shorten or remove such "
                f"rows, or give {limit} to have them truncated."
            )
        if windows:
            size = f"--seq-len {self._lengths.window}"
            self._warnings.count(f"Cut {{}} into windows of {size}, losing nothing", origin, noun="long text")
        if not any(sequence.learned):
            reason = f"whose answer starts past {limit}" if len(ids) > most else "with no token to predict"
            self._warnings.count(f"Dropped {{}} {reason}", origin)
            return
        if len(ids) > most:
            self._warnings.count(f"Truncated {{}} to {limit}", origin)
        yield sequence

    def _events(self, example: Example) -> Iterator[_Event]:
        origin = example.origin
        if isinstance(example, Tokens):
            if example.ids.min() < 0 or example.ids.max() >= self._vocabulary:
                raise origin.error(
                    f"`input_ids` has a number outside the tokenizer's {self._vocabulary:,} tokens. "
                    "Tokenize the data with this model's tokenizer."
                )
            yield example
        elif isinstance(example, Text):
            yield from self._framed(_Start(origin, windowed=True, add_bos=True, add_eos=True), [(example.parts, True)])
        elif isinstance(example, Completion):
            start = _Start(origin, windowed=False, add_bos=True, add_eos=True)
            yield from self._framed(start, [([example.prompt], False), ([example.completion], True)])
        else:
            chat = self._chat_format(example)
            if chat.reasoning_switch and any(has_reasoning(example.messages[index]) for index in example.answers):
                chat = self._chat_format(replace(example, options=chat.reasoning_switch | example.options))
            # A model's own template writes the special tokens that it wants.
            start = _Start(origin, windowed=False, add_bos=chat.is_plain, add_eos=False)
            for segments in chat.renderings(example):
                yield from self._framed(start, [([text], learned) for text, learned in segments])

    def _framed(self, start: _Start, segments: Iterable[tuple[Iterable[str], bool]]) -> Iterator[_Event]:
        yield start
        context = ""
        oddities: set[str] = set()
        for parts, learned in segments:
            for text in _pieces(parts):
                oddities.update(_oddities(start.origin, text))
                yield _Piece(text, learned, context)
                context = (context + text)[-_CONTEXT_CHARS:]
        for oddity in sorted(oddities):
            self._warnings.count(f"Kept {{}} with {oddity}", start.origin)
        yield _End()

    def _chat_format(self, conversation: Conversation) -> ChatFormat:
        key = as_json([bool(conversation.tools), conversation.options])
        if key not in self._formats:
            if len(self._formats) == _MOST_FORMATS:
                self._formats.clear()
            self._formats[key] = ChatFormat(self._tokenizer, conversation, self._today, self._warnings)
            self._stops |= dict.fromkeys(self._formats[key].ends.stops())
        if self._formats[key].is_plain:
            sentence = 'The tokenizer has no chat template: wrote {} as "User: ...\\nAssistant: ..."'
            self._warnings.count(sentence, conversation.origin, noun="conversation")
        return self._formats[key]

    def _encoded(self, events: Iterator[_Event]) -> Iterator[tuple[_Event, list[int]]]:
        for batch in batched(events, _chars_in, _BATCH_CHARS):
            pieces = [event for event in batch if isinstance(event, _Piece)]
            contexts = self._encode([piece.context for piece in pieces])
            wholes = self._encode([piece.context + piece.text for piece in pieces])
            encoded = map(self._continuation, pieces, contexts, wholes)
            for event in batch:
                yield event, next(encoded) if isinstance(event, _Piece) else []

    def _continuation(self, piece: _Piece, context: list[int], whole: list[int]) -> list[int]:
        """A piece's tokens. Encoded alone it would count as a text's start, where SentencePiece adds a space."""
        if whole[: len(context)] != context:
            # A token straddles the boundary. Try a context that hardly ever merges with what follows.
            context, whole, alone = self._encode(["\n", "\n" + piece.text, piece.text])
            if whole[: len(context)] != context:
                return alone
        return whole[len(context) :]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if not texts:
            return []
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _sequence(ids: list[int], learned: list[bool], first: int, most: int) -> Sequence:
    return Sequence(ids[first : first + most], [False, *learned[first + 1 : first + most]])


def _oddities(origin: Origin, text: str) -> Iterator[str]:
    """What an editor does not show and a tokenizer sees. It may be meant, so it is reported and not changed."""
    if broken := _LONE_SURROGATE.search(text):
        raise origin.error(f"{quoted(broken.group())} is only part of a character. Remove it.")
    if not unicodedata.is_normalized("NFC", text) and _COMBINING_ACCENT.search(text):
        yield "accents as separate characters (NFD), unlike typed text"
    if _CONTROL_CHARACTER.search(text):
        yield "control characters, such as NUL or colour codes"
    if "\xa0" in text:
        yield "no-break spaces"


def _pieces(parts: Iterable[str]) -> Iterator[str]:
    """The parts' text in pieces of bounded length. The cuts depend on the text alone, not on how it came in parts."""
    held: list[str] = []
    held_chars = 0
    for part in parts:
        held.append(part)
        held_chars += len(part)
        if held_chars > _PIECE_CHARS:
            text, start = "".join(held), 0
            while len(text) - start > _PIECE_CHARS:
                cuts = (cut.match(text, start, start + _PIECE_CHARS) for cut in _CUTS)
                stop = next((cut.end() for cut in cuts if cut), start + _PIECE_CHARS)
                yield text[start:stop]
                start = stop
            held, held_chars = [text[start:]], len(text) - start
    if held_chars:
        yield "".join(held)


def _chars_in(event: _Event) -> int:
    if isinstance(event, _Piece):
        return len(event.text) + len(event.context)
    return len(event.ids) if isinstance(event, Tokens) else 1
