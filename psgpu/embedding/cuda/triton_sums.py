"""The Triton kernels that move and add rows. embedding/segments.py explains chunks and levels.

Their output [count, WIDTH] is cut into *pieces* of VECTOR words, which one instruction loads or stores. A program takes
PIECES of them in a run, wherever rows begin, so that every lane has work at any width. No piece depends on another.
In a program, `row` [PIECES, 1] and `column` [PIECES, VECTOR] say where its words lie. Element offsets are 64-bit.

Sizes are in `do_not_specialize`, or Triton would compile again whenever one differs in being a multiple of 16.
"""

import triton
import triton.language as tl

from psgpu.embedding import segments

# A kernel may read only those globals that are constexpr.
FAN_IN = tl.constexpr(segments.FAN_IN)
FAN_IN_BITS = tl.constexpr(segments.FAN_IN_BITS)
UNROLL = tl.constexpr(4)  # so many parts of a sum are loaded at once; one by one, each would wait for memory


@triton.jit
def _own_pieces(WIDTH: tl.constexpr, PIECES: tl.constexpr, VECTOR: tl.constexpr) -> tl.tensor:
    """This program's `row` and `column`."""
    piece = tl.program_id(0).to(tl.int64) * PIECES + tl.arange(0, PIECES)[:, None]
    first_column = (piece % (WIDTH // VECTOR)).to(tl.int32) * VECTOR
    return piece // (WIDTH // VECTOR), first_column + tl.arange(0, VECTOR)[None, :]


@triton.jit(do_not_specialize=["count"])
def gather(
    count: tl.tensor,
    rows: tl.tensor,
    row_counts: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    WORDS: tl.constexpr,
    COUNT_WORDS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    COUNTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """The first COUNTS columns, 0 or 2, are show and click. `row_counts` is `rows` again, typed as they are."""
    row, column = _own_pieces(WIDTH, PIECES, VECTOR)
    target = tl.load(targets + row, mask=row < count, other=-1).to(tl.int64)
    live = target >= 0
    # The load begins COUNTS words early, so that the weights land in their columns. The counts replace those words.
    values = tl.load(rows + target * WORDS + (WEIGHTS - COUNTS) + column, mask=live)
    if COUNTS:
        counts = tl.load(row_counts + target * (WORDS // COUNT_WORDS) + column, mask=live & (column < COUNTS))
        values = tl.where(column < COUNTS, counts.to(tl.float32), values)
    tl.store(out + row * WIDTH + column, values, mask=live)


@triton.jit(do_not_specialize=["count"])
def pool(
    count: tl.tensor,
    weights: tl.tensor,
    inverse: tl.tensor,
    offsets: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    ONE_KEY_EACH: tl.constexpr,
    COUNTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Sum each bag's weights. A bag without keys gets zeros.

    `factors` may be None. They do not apply to the first COUNTS columns, which are show and click.
    """
    bag, column = _own_pieces(WIDTH, PIECES, VECTOR)
    live = bag < count
    if ONE_KEY_EACH:
        row = tl.load(inverse + bag, mask=live, other=-1).to(tl.int64)
        sums = tl.load(weights + row * WIDTH + column, mask=row >= 0, other=0.0)
        if factors is not None:
            sums *= tl.where(column < COUNTS, 1.0, tl.load(factors + bag, mask=row >= 0, other=0.0))
    else:
        start = tl.load(offsets + bag, mask=live, other=0)
        length = tl.load(offsets + bag + 1, mask=live, other=0) - start
        sums = tl.full((PIECES, VECTOR), 0.0, tl.float32)
        longest = tl.max(length)
        i = 0
        while i < longest:
            more = i < length
            row = tl.load(inverse + start + i, mask=more, other=0).to(tl.int64)
            term = tl.load(weights + row * WIDTH + column, mask=more, other=0.0)
            if factors is not None:
                term *= tl.where(column < COUNTS, 1.0, tl.load(factors + start + i, mask=more, other=0.0))
            sums += term
            i += 1
    tl.store(out + bag * WIDTH + column, sums, mask=live)


@triton.jit
def _chunk_place(occurrences: tl.tensor, position: tl.tensor, span_bits: tl.tensor) -> tl.tensor:
    """The first of the two rows of `chunks` for the window of that span which holds `position`.

    A window holds the beginnings of two chunks at most: of one that continues a segment, which gets this row, and of a
    segment's first, which gets the next. A level with room for n chunks has rows n to 2n, so levels do not overlap.
    """
    windows = ((occurrences - 1) >> span_bits) + 1
    return 2 * (windows + (position >> span_bits))


@triton.jit
def _add_up(
    values: tl.tensor,
    chunks: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    occurrences: tl.tensor,
    begin: tl.tensor,
    length: tl.tensor,
    begins_segment: tl.tensor,
    span_bits: tl.tensor,
    column: tl.tensor,
    MIN_COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Sum the `length` terms from `begin`, in order: from their chunks of that span, or from `values` if it is 1.

    The terms are multiplied by their `factors`, unless that is None. MIN_COLUMN, unless it is None, gets
    the minimum in place of the sum.
    """
    parts = (length + (1 << span_bits) - 1) >> span_bits
    first_place = _chunk_place(occurrences, begin, span_bits)
    from_values = span_bits == 0
    source = tl.where(from_values, values, chunks)
    total = tl.full(column.shape, 0.0, tl.float32)
    if MIN_COLUMN is not None:
        total = tl.where(column == MIN_COLUMN, float("inf"), total)
    most_parts = tl.max(parts)
    i = 0
    while i < most_parts:
        for _ in tl.static_range(UNROLL):
            more = i < parts
            term = tl.load(terms + begin + i, mask=more & from_values, other=0)
            place = first_place + 2 * i + (begins_segment & (i == 0)).to(tl.int32)
            row = tl.where(from_values, term, place).to(tl.int64)
            value = tl.load(source + row * WIDTH + column, mask=more, other=0.0)
            if factors is not None:
                value *= tl.load(factors + begin + i, mask=more & from_values, other=1.0)
            if MIN_COLUMN is None:
                total += value
            else:
                total = tl.where(more & (column == MIN_COLUMN), tl.minimum(total, value), total + value)
            i += 1
    return total


@triton.jit(do_not_specialize=["count", "occurrences", "distinct", "level"])
def sum_chunks(
    count: tl.tensor,
    values: tl.tensor,
    chunks: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    occurrences: tl.tensor,
    distinct: tl.tensor,
    level: tl.tensor,
    MIN_COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Fill one level's `count` rows of `chunks`, as far as the batch has such chunks."""
    chunk, column = _own_pieces(WIDTH, PIECES, VECTOR)
    span_bits = level * FAN_IN_BITS
    span = 1 << span_bits
    window = (chunk >> 1).to(tl.int32) << span_bits
    is_first = (chunk & 1) == 1

    # A segment longer than the span reaches the end of the window where it starts. If it continues in a window, it
    # holds that window's first position.
    position = tl.where(is_first, window + span - 1, window)
    row = tl.load(rows + position, mask=(chunk < count) & (position < occurrences), other=distinct)
    start = tl.load(starts + row, mask=row < distinct, other=0)
    stop = tl.load(starts + row + 1, mask=row < distinct, other=0)
    begin = window + (start & (span - 1))
    live = (stop - start > span) & (is_first == (start >= window)) & (begin < stop)

    length = tl.where(live, tl.minimum(stop - begin, span), 0)
    part_bits = span_bits - FAN_IN_BITS
    total = _add_up(
        values, chunks, terms, factors, occurrences, begin, length, is_first, part_bits, column, MIN_COLUMN, WIDTH
    )
    tl.store(chunks + (count + chunk) * WIDTH + column, total, mask=live)


@triton.jit(do_not_specialize=["count", "occurrences"])
def sum_segments(
    count: tl.tensor,
    values: tl.tensor,
    chunks: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    starts: tl.tensor,
    occurrences: tl.tensor,
    out: tl.tensor,
    bad: tl.tensor,
    FLAGS_BAD: tl.constexpr,
    MIN_COLUMN: tl.constexpr,
    WIDTH: tl.constexpr,
    PIECES: tl.constexpr,
    VECTOR: tl.constexpr,
) -> None:
    """Sum each segment that is not empty. With FLAGS_BAD, a sum that is not finite makes `bad` NaN."""
    row, column = _own_pieces(WIDTH, PIECES, VECTOR)
    start = tl.load(starts + row, mask=row < count, other=0)
    length = tl.load(starts + row + 1, mask=row < count, other=0) - start
    longest = tl.max(length)
    if longest > 0:
        live = length > 0
        part_bits = tl.full(length.shape, 0, tl.int32)  # of the span of each segment's highest level
        while longest > FAN_IN:
            part_bits += tl.where((length - 1) >> part_bits >= FAN_IN, FAN_IN_BITS, 0)
            longest = (longest + FAN_IN - 1) >> FAN_IN_BITS
        total = _add_up(
            values, chunks, terms, factors, occurrences, start, length, live, part_bits, column, MIN_COLUMN, WIDTH
        )
        tl.store(out + row * WIDTH + column, total, mask=live)
        if FLAGS_BAD:
            # Zero times a finite number is 0, and NaN otherwise. `row * 0` gives the one pointer the mask's shape.
            zero_or_nan = tl.sum(total * 0.0, axis=1)[:, None]
            tl.store(bad + row * 0, zero_or_nan, mask=zero_or_nan != 0)
