"""From a grid's entries and their signs to eight codes, in the way that suits each target.

An entry is ranks or bytes. Ranks are one word of nibbles, which say which magnitude each value has: the first four in
the bytes' low nibbles and the last four in their high ones. A sign goes in the same nibble, and a look-up in registers
then gives the codes. A CPU takes ranks, since fetching an entry is what costs. An Intel GPU has no such look-up, and
takes the magnitudes' bytes. NVIDIA's look-up has eight entries, which is enough for IQ2's three magnitudes.
"""

from collections.abc import Sequence
from typing import Any

from numba_dpex import device_func

from strata.kernels.formats.fields import bit_in_each_byte
from strata.kernels.lanes import IS_GPU, LACKS_BYTE_SHUFFLE, Int, Ints, Words, lane, nibble_table
from strata.kernels.lanes.shuffles import count_bits, permute

_IS_NVIDIA = IS_GPU and not LACKS_BYTE_SHUFFLE
IQ2_ENTRY_WORDS = 1 if _IS_NVIDIA else 2

# A product with this has bits 0 to 3 at the top of its bytes' low nibbles, and bits 4 to 6 at the top of the high ones.
_TO_NIBBLES = 0x01020408
_LAST_SIGN = 0x80000000
# The selector that fills each byte with its top bit.
_TOP_BITS = 0xBA98


def make_entries(magnitudes: Sequence[int], entry_size: int, even: bool) -> Any:
    """A device function from two indexes and the low bits of `signs` to eight codes. An entry of 8 takes the first.

    If `even`, only seven signs are stored, and the eighth makes the number of minuses even.
    """
    if _IS_NVIDIA:
        return _by_permuted_ranks(magnitudes, even) if entry_size == 8 else _by_masks(magnitudes, even)
    return _by_borrows(entry_size, even) if IS_GPU else _by_ranks(magnitudes, entry_size, even)


def _by_ranks(magnitudes: Sequence[int], entry_size: int, even: bool) -> Any:
    positive = (*magnitudes, *[0] * (8 - len(magnitudes)))
    levels = nibble_table((*positive, *(-magnitude for magnitude in positive)))

    @device_func
    def entries(grid: Words, first: Ints, second: Ints, signs: Ints) -> tuple[Ints, Ints]:
        seven = (signs & 127) * _TO_NIBBLES & 0x88888888
        # The product adds the seven up in its top bit.
        last = (seven * 0x11111111 if even else signs << 24) & _LAST_SIGN
        return levels((grid[first] if entry_size == 8 else grid[first] | grid[second] << 4) | seven | last)

    return entries


def _by_permuted_ranks(magnitudes: Sequence[int], even: bool) -> Any:
    positive, negative = (int.from_bytes([sign * each % 256 for each in magnitudes], "little") for sign in (1, -1))

    @device_func
    def entries(grid: Words, first: Ints, second: Ints, signs: Ints) -> tuple[Ints, Ints]:
        last = count_bits(signs & 127) << 30 if even else signs << 23 & 1 << 30
        selector = grid[first] + ((signs & 127) * (_TO_NIBBLES >> 1) + last & 0x44444444)
        # The top byte is never chosen. It keeps this word in a register, where a constant would be loaded for each use.
        table = positive | lane() << 24
        low, high = permute(table, negative, selector), permute(table, negative, selector >> 16)
        return permute(low, high, 0x6420), permute(low, high, 0x7531)

    return entries


def _by_masks(magnitudes: Sequence[int], even: bool) -> Any:
    are_odd = all(magnitude % 2 for magnitude in magnitudes)

    @device_func
    def negated(entry: Ints, tops: Ints) -> Ints:
        """The bytes whose top bit is set in `tops`. No magnitude is 0, so nothing is borrowed."""
        mask = permute(tops, 0, _TOP_BITS)
        return entry ^ mask & 0xFEFEFEFE if are_odd else entry ^ mask & (entry ^ 0x01010100 - entry)

    @device_func
    def entries(grid: Words, first: Ints, second: Ints, signs: Ints) -> tuple[Ints, Ints]:
        seven = signs & 127
        high = seven * _TO_NIBBLES + (count_bits(seven) << 31) if even else (signs & 0xF0) * _TO_NIBBLES
        return negated(grid[first], seven * (_TO_NIBBLES << 4)), negated(grid[second], high)

    return entries


def _by_borrows(entry_size: int, even: bool) -> Any:
    high_pairs = (0x4C if even else 0xCC) << 14

    @device_func
    def negated(entry: Ints, ones: Ints) -> Ints:
        """The bytes where `ones` has a 1. No magnitude is 0, so nothing is borrowed from the next."""
        return entry - ones ^ ones * 255

    @device_func
    def entries(grid: Words, first: Ints, second: Ints, signs: Ints) -> tuple[Ints, Ints]:
        # An Intel GPU takes two instructions for a factor of more than 16 bits.
        doubled = (signs & 0x33 | signs << 14 & high_pairs) * 0x81
        low, high = doubled & 0x01010101, doubled >> 4 & 0x01010101
        if even:
            high |= (low + high) * 0x01010101 & 0x01000000
        if entry_size == 8:
            return negated(grid[2 * first], low), negated(grid[2 * first + 1], high)
        return negated(grid[first], low), negated(grid[second], high)

    return entries


@device_func
def _shifted_index(low: Ints, high: Ints, j: Int, bits: Int) -> Ints:
    return low >> 8 * j & 255 | high << 8 - bits * j & (256 << bits) - 256


@device_func
def _permuted_index(low: Ints, high: Ints, j: Int, bits: Int) -> Ints:
    apart = bit_in_each_byte(high) if bits == 1 else ((high & 255) * 0x1001 & 0x000F000F) * 0x41 & 0x03030303
    return permute(low, apart, 0xCC40 + 0x11 * j)


# Byte j of `low`, below the j-th group of `bits` bits of `high`.
wide_index = _permuted_index if _IS_NVIDIA else _shifted_index
