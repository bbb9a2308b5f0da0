"""Holds sampling to a grammar, through llguidance."""

import llguidance
import numpy as np

from strata.errors import StrataError, printable
from strata.main.api.calls import CLOSE_CALL, OPEN_CALL
from strata.main.api.parser import CLOSE_THOUGHT, OPEN_THOUGHT
from strata.main.tokenizer import Tokenizer

_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
# Grammars spell these as text, whichever type the vocabulary gives them.
_TAGS = frozenset({OPEN_CALL, CLOSE_CALL, OPEN_THOUGHT, CLOSE_THOUGHT})


class GrammarConstraint:
    """The engine's `Constraint` for one reply."""

    def __init__(self, matcher: llguidance.LLMatcher, vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size

    def allowed(self) -> np.ndarray:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(bool)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = printable(self._matcher.get_error().partition("\n")[0])[:300]
            raise StrataError(f"The schema cannot be enforced: {cause}. Simplify it.")


class _Vocabulary:
    """The tokenizer, as llguidance asks to see one."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id, self.bos_token_id = min(tokenizer.stop_ids), tokenizer.bos_id
        self.tokens = [tokenizer.token_bytes(token) for token in range(tokenizer.vocab_size)]
        controls = {tokenizer.added_ids[text] for text in tokenizer.control_texts - _TAGS}
        self.special_token_ids = sorted(controls | tokenizer.stop_ids)

    def __call__(self, text: str) -> list[int]:
        """llguidance passes bytes instead, unless that raises."""
        return self._tokenizer.encode_continuation(text, _TAGS)


class Constraints:
    """Makes constraints for one model, whose `vocab_size` may be padded beyond its tokenizer's."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tokenizer = None
        if tokenizer.stop_ids:
            vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
            self._tokenizer = llguidance.LLTokenizer(vocabulary, eos_token=sorted(tokenizer.stop_ids))

    def compile(self, grammar: str) -> GrammarConstraint:
        if self._tokenizer is None:
            raise StrataError("This model has no token that ends a reply, so it cannot follow a schema. Ask for none.")
        matcher = llguidance.LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        constraint = GrammarConstraint(matcher, self._vocab_size)
        # A grammar that cannot even start is the client's mistake, and is better refused before it is queued.
        constraint.allowed()
        return constraint
