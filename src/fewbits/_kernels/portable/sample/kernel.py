"""The kernels that choose each row's next token, without a sort.

A draw is a race: the token with the largest weight over its exponential noise wins. Top-k, top-p and min-p each keep
the tokens down to some rank. So if the winner is not kept, the draw is among the tokens ranked ahead of it, and one
pass both finds their winner and sums the weight by which top-p judges. A winner is kept with at least top-p's
probability, and each pass leaves a random share of the ranks, so there are few passes.

`score_kernel` spreads a row over many CTAs, and sums up each chunk. `top_k_kernel` lists the few tokens that may be
among the first k, which spares the passes the rest. `choose_kernel` joins the chunks and makes the passes.

Scores are stored as keys: integers in the same order, with NaN the largest, as `torch.argmax` has it. Settings are
run-time numbers, so that none causes a compilation.
"""

import triton
import triton.language as tl

from fewbits._kernels.common.codecs import bits_of, from_bits, widen
from fewbits._kernels.runtime.pdl import pdl_wait

SEEN, ENDS = tl.constexpr(1), tl.constexpr(2)  # bits of a token's mark. Each of the others is a ban
LARGEST, INFINITY = tl.constexpr(0x7FFFFFFF), tl.constexpr(0x7F800000)  # keys


@triton.jit
def setting(number, DTYPE: tl.constexpr):
    return tl.full((), number, tl.int64).to(tl.float64, bitcast=True).to(DTYPE)


@triton.jit
def is_set(number):
    return tl.full((), number, tl.int64) != 0


@triton.jit
def key_of(score):
    bits = bits_of(score)
    return tl.where(score != score, LARGEST, tl.where(bits < 0, -(bits & LARGEST), bits))


@triton.jit
def score_of(key):
    return tl.where(key < 0, -from_bits(-key), from_bits(key))


@triton.jit
def entry(key, token):
    """The largest entry has the largest key, and of equal keys the first token."""
    return (key.to(tl.int64) << 32) | (token ^ LARGEST).to(tl.int64)


@triton.jit
def unpacked(entry):
    return (entry >> 32).to(tl.int32), entry.to(tl.int32) ^ LARGEST


@triton.jit
def score_kernel(
    logits, marks, noise, keys, divisors, group_keys, tops, masses, winners, numbers, logits_stride, vocabulary, chunks,
    CHUNK: tl.constexpr, GROUP: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A chunk's mass and its winner's race are relative to its own top score."""
    bans, races, filters = setting(numbers[0], tl.int32), is_set(numbers[1]), is_set(numbers[2])
    penalty, inverse_penalty = setting(numbers[3], tl.float32), setting(numbers[4], tl.float32)
    part = tl.program_id(0).to(tl.int64)
    row, chunk = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks
    group = tl.arange(0, CHUNK // GROUP)
    within = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    token = chunk * CHUNK + within
    real = token < vocabulary
    pdl_wait(PDL)
    score = widen(tl.load(logits + row * logits_stride + token, real, 0.0))
    mark = tl.load(marks + part * CHUNK + within).to(tl.int32)
    score = tl.where((mark & SEEN) != 0, score * tl.where(score < 0, penalty, inverse_penalty), score)
    score = tl.where(real & ((mark & bans) == 0), score * setting(numbers[5], tl.float32), -float("inf"))
    key = key_of(score)
    top = tl.max(tl.max(entry(key, token), 1), 0)
    tl.store(tops + part, top)
    if filters:
        tl.store(keys + part * CHUNK + within, key)
        tl.store(group_keys + part * (CHUNK // GROUP) + group, tl.max(key, 1))
    if races:
        weight = tl.where(key > -INFINITY, tl.exp(score - score_of(unpacked(top)[0])), 0.0)
        divisor = tl.load(noise + row * vocabulary + token, real, 1.0)
        tl.store(divisors + part * CHUNK + within, divisor, filters)
        tl.store(masses + part, tl.sum(tl.sum(weight, 1), 0))
        tl.store(winners + part, tl.max(tl.max(entry(bits_of(weight / divisor), token), 1), 0))


@triton.jit
def kth_largest(keys, count, k, WIDTH: tl.constexpr):
    """Found four bits at a time. If fewer than k keys are above that of minus infinity, it is the next above that."""
    found, shift = tl.full((), -LARGEST - 1, tl.int64), 28
    while shift >= 0:
        pivots = (found + (tl.arange(0, 16).to(tl.int64) << shift)).to(tl.int32)
        reached, first = tl.zeros((16, WIDTH), tl.int32), 0
        while first < count:
            place = first + tl.arange(0, WIDTH)[None, :]
            reached += (tl.load(keys + place, place < count, -LARGEST) >= pivots[:, None]).to(tl.int32)
            first += WIDTH
        found += tl.max(tl.where(tl.sum(reached, 1) >= k, tl.arange(0, 16), 0), 0).to(tl.int64) << shift
        shift -= 4
    return tl.maximum(found.to(tl.int32), -INFINITY + 1)


@triton.jit
def top_k_kernel(
    noise, keys, group_keys, listed_groups, listed_keys, listed_tokens, divisors, lists, numbers, vocabulary, chunks,
    CHUNK: tl.constexpr, GROUP: tl.constexpr, THREADS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The k-th largest of the groups' maxima is at most the k-th key, and only about k groups reach it.

    The tokens that reach it are listed in their order. A row of `lists` gets their count, and the k-th key.
    """
    row, k, groups = tl.program_id(0).to(tl.int64), setting(numbers[0], tl.int32), chunks * (CHUNK // GROUP)
    group_keys += row * groups
    listed_groups += row * groups
    keys += row * groups * GROUP
    listed_keys += row * groups * GROUP
    listed_tokens += row * groups * GROUP
    divisors += row * groups * GROUP
    pdl_wait(PDL)
    bound = kth_largest(group_keys, groups, k, THREADS)
    reaching, first = 0, 0
    while first < groups:
        group = first + tl.arange(0, THREADS)
        reaches = (tl.load(group_keys + group, group < groups, -LARGEST) >= bound).to(tl.int32)
        tl.store(listed_groups + reaching + tl.cumsum(reaches, 0) - 1, group, reaches != 0)
        reaching += tl.sum(reaches, 0)
        first += THREADS
    tl.debug_barrier()  # threads read what others have listed
    count, first = 0, 0
    while first < reaching:
        place = first + tl.arange(0, TILE) // GROUP
        token = tl.load(listed_groups + place, place < reaching, 0) * GROUP + tl.arange(0, TILE) % GROUP
        token = tl.max_contiguous(token, 1)  # or wide loads would move every operand of the stores between threads
        key = tl.load(keys + token, place < reaching, -LARGEST)
        listed = (key >= bound).to(tl.int32)
        divisor = tl.load(noise + row * vocabulary + token, listed != 0)
        to = count + tl.cumsum(listed, 0) - 1
        tl.store(listed_keys + to, key, listed != 0)
        tl.store(listed_tokens + to, token, listed != 0)
        tl.store(divisors + to, divisor, listed != 0)
        count += tl.sum(listed, 0)
        first += TILE // GROUP
    tl.debug_barrier()
    tl.store(lists + 2 * row, count)
    tl.store(lists + 2 * row + 1, kth_largest(listed_keys, count, k, THREADS))


@triton.jit
def look_ahead(keys, divisors, count, own_key, own_place, top, min_p, TILE: tl.constexpr):
    """The weight of the tokens that rank ahead of one, and the entry of their winner, or -1 if there are none.

    Where top-p cuts through equal scores it keeps the later tokens, as a stable ascending sort does in transformers.
    """
    mass, winner, first = tl.zeros((TILE,), tl.float32), tl.full((TILE,), -1, tl.int64), 0
    while first < count:
        place = tl.multiple_of(first, TILE) + tl.arange(0, TILE)
        loaded = place < tl.cdiv(count, 16) * 16  # so that the loads are wide
        key, divisor = tl.load(keys + place, loaded, 0), tl.load(divisors + place, loaded, 1.0)
        ahead = (place < count) & (key >= own_key + (place <= own_place).to(tl.int32))
        weight = tl.where(ahead, tl.exp(score_of(key) - top), 0.0)
        mass += weight
        winner = tl.maximum(winner, tl.where(ahead & (weight >= min_p), entry(bits_of(weight / divisor), place), -1))
        first += TILE
    return tl.sum(mass, 0), tl.max(winner, 0)


@triton.jit
def choose_kernel(
    marks, runners, divisors, tops, masses, winners, listed_tokens, lists, valid, pad, text, unfinished, tokens,
    numbers, vocabulary, chunks, CHUNK: tl.constexpr, PARTS: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`runners` are the keys of the listed tokens, or without top-k those of all.

    A row that is to be drawn from and has no distribution gets its greedy token, and clears `valid`.
    """
    draws, is_listed, pads, remembers = is_set(numbers[0]), is_set(numbers[1]), is_set(numbers[2]), is_set(numbers[3])
    top_p, min_p = setting(numbers[4], tl.float32), setting(numbers[5], tl.float32)
    row = tl.program_id(0).to(tl.int64)
    part, real = row * chunks + tl.arange(0, PARTS), tl.arange(0, PARTS) < chunks
    start = row * chunks * CHUNK
    pdl_wait(PDL)
    is_padded, padding = pads & (tl.load(unfinished + row) == 0), tl.load(pad, pads, 0)
    chunk_tops = tl.load(tops + part, real, -LARGEST << 32)
    top_key, token = unpacked(tl.max(chunk_tops, 0))
    is_finite = tl.abs(top_key) < INFINITY
    if draws & is_finite:
        top = score_of(top_key)
        if is_listed:  # it starts just behind the last token that top-k keeps
            count, key, place, total = tl.load(lists + 2 * row), tl.load(lists + 2 * row + 1), -1, 0.0
            in_doubt = is_listed
        else:
            scale = tl.where(real, tl.exp(score_of(unpacked(chunk_tops)[0]) - top), 0.0)
            race, runner = unpacked(tl.load(winners + part, real, 0))
            place = unpacked(tl.max(tl.where(real, entry(bits_of(from_bits(race) * scale), runner), -1), 0))[1]
            total = tl.sum(tl.load(masses + part, real, 0.0) * scale, 0)
            count, key = vocabulary, tl.load(runners + start + place, (top_p < 1) | (min_p > 0), 0)
            in_doubt = (top_p < 1) | (tl.exp(score_of(key) - top) < min_p)
        while in_doubt:
            mass, rival = look_ahead(runners + start, divisors + start, count, key, place, top, min_p, TILE)
            total = tl.where(place < 0, mass, total)
            loses = (rival >= 0) & ((place < 0) | (mass >= top_p * total) | (tl.exp(score_of(key) - top) < min_p))
            place = tl.where(loses, unpacked(rival)[1], place)
            key = tl.load(runners + start + place)
            in_doubt = loses & (top_p < 1)
        token = tl.load(listed_tokens + start + place, is_listed, place)
    mark = tl.load(marks + start + token)
    chosen = tl.where(is_padded, padding, token.to(tl.int64))
    tl.debug_barrier()  # every thread has read what one now overwrites
    tl.store(text + row * setting(numbers[6], tl.int64) + setting(numbers[7], tl.int64), chosen)
    tl.store(tokens + row, chosen)
    tl.store(marks + start + token, mark | SEEN, remembers)
    tl.store(unfinished + row, 0, (mark & ENDS) != 0)
    tl.store(valid, 0, draws & ~(is_finite | is_padded))
