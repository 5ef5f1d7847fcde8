"""The main loops for operands that wgmma takes as they are. Each gives a warpgroup's accumulators for a tile."""

from fewbits._kernels.hopper.config import SLAB
from fewbits._kernels.hopper.gluon import gl, jit, reinterpret, warpgroup_mma, warpgroup_mma_wait
from fewbits._kernels.hopper.ring import (
    advance,
    await_products,
    await_stage,
    await_turn,
    pass_turn,
    promote,
    release,
    zero_accumulators,
    zeros,
)


@jit
def staged_scales(staged, index, AXIS: gl.constexpr, MMA: gl.constexpr, SIDE: gl.constexpr):
    """A box's scales, with `AXIS` added so that they broadcast against its product."""
    if SIDE.scales == 0:
        return gl.full((1, 1), 1.0, gl.float32, MMA)
    else:
        return gl.expand_dims(staged.index(index).load(gl.SliceLayout(AXIS, MMA)), AXIS)


@jit
def step_scales(ring, stage, GROUP: gl.constexpr, MMA: gl.constexpr, C: gl.constexpr):
    """What each of a stage's products is to be multiplied by."""
    X_AXIS: gl.constexpr = 0 if C.swapped else 1
    x, scales = staged_scales(ring[2], stage * C.x.boxes + GROUP, X_AXIS, MMA, C.x), ()
    for box in gl.static_range(C.w.boxes):
        scales += (x * staged_scales(ring[3], stage * C.w.boxes + box, 1 - X_AXIS, MMA, C.w),)
    return scales


@jit
def start_product(
    ring, stage, acc, BOX: gl.constexpr, GROUP: gl.constexpr, C: gl.constexpr, ADDS: gl.constexpr = False
):
    x, w = ring[0].index(stage * C.x.boxes + GROUP), ring[1].index(stage * C.w.boxes + BOX)
    if C.swapped:
        return warpgroup_mma(w, x.permute((1, 0)), acc, use_acc=ADDS, is_async=True)
    else:
        return warpgroup_mma(x, w.permute((1, 0)), acc, use_acc=ADDS, is_async=True)


@jit
def product_in_turn(ring, stage, registers, BOX: gl.constexpr, GROUP: gl.constexpr, C: gl.constexpr):
    await_turn(GROUP)
    pending = start_product(ring, stage, registers, BOX, GROUP, C)
    pass_turn(GROUP)
    return warpgroup_mma_wait(0, deps=[pending])


@jit
def by_turns(ring, steps, place, GROUP: gl.constexpr, C: gl.constexpr):
    """FP8 in the largest tile. The registers hold just one partial product, which is why it is passed on."""
    left, right = zero_accumulators(C)
    partial = left
    for _ in range(steps):
        await_stage(ring, place)
        left_scale, right_scale = step_scales(ring, place[0], GROUP, gl.constexpr(left.type.layout), C)
        partial = product_in_turn(ring, place[0], partial, 0, GROUP, C)
        left = promote(partial, left_scale, left)
        partial = product_in_turn(ring, place[0], partial, 1, GROUP, C)
        release(ring, place[0])
        right = promote(partial, right_scale, right)
        place = advance(place, C)
    return (left, right), place


@jit
def alone(ring, steps, place, C: gl.constexpr):
    """`by_turns` for a warpgroup whose partner has no rows. It scales one half of a box while the next multiplies."""
    HALF: gl.constexpr = C.w.rows // 2
    sums = (zeros(HALF, C),) * 4
    partials = sums[:2]
    for _ in range(steps):
        await_stage(ring, place)
        scales, x = step_scales(ring, place[0], 0, gl.constexpr(sums[0].type.layout), C), ring[0].index(2 * place[0])
        started = ()
        for i in gl.static_range(6):
            if i >= 2:
                partial = warpgroup_mma_wait(0 if i == 5 else 1, deps=[started[i - 2]])
                if i == 5:
                    release(ring, place[0])
                sums, partials = sums[1:] + (promote(partial, scales[i // 2 - 1], sums[0]),), (partial, partials[0])  # noqa: RUF005
            if i < 4:
                w = ring[1].index(2 * place[0] + i // 2).slice(i % 2 * HALF, HALF).permute((1, 0))
                started += (warpgroup_mma(x, w, partials[1 if i == 1 else 0], use_acc=False, is_async=True),)
        place, partials = advance(place, C), (partials[1], partials[0])
    return (side_by_side(sums[0], sums[1], C), side_by_side(sums[2], sums[3], C)), place


@jit
def side_by_side(left, right, C: gl.constexpr):
    whole = gl.join(left, right).permute(0, 2, 1).reshape(SLAB, C.w.rows)
    return gl.convert_layout(whole, zeros(C.w.rows, C).type.layout, True)


@jit
def several_steps(ring, accumulators, place, STEPS: gl.constexpr, GROUP: gl.constexpr, C: gl.constexpr):
    """All the products are started before the first is awaited, to hide wgmma's latency."""
    BOXES: gl.constexpr = C.w.boxes
    stages, started = (), ()
    for _ in gl.static_range(STEPS):
        await_stage(ring, place)
        for box in gl.static_range(BOXES):
            started += (start_product(ring, place[0], gl.zeros_like(accumulators[0]), box, GROUP, C),)
        stages += (place[0],)
        place = advance(place, C)
    for i in gl.static_range(STEPS):
        scales, sums = step_scales(ring, stages[i], GROUP, gl.constexpr(accumulators[0].type.layout), C), ()
        for box in gl.static_range(BOXES):
            partial = warpgroup_mma_wait((STEPS - i) * BOXES - box - 1, deps=[started[i * BOXES + box]])
            if box == BOXES - 1:
                release(ring, stages[i])
            sums += (promote(partial, scales[box], accumulators[box]),)
        accumulators = sums
    return accumulators, place


@jit
def overlapped(ring, steps, place, GROUP: gl.constexpr, C: gl.constexpr):
    """FP8 in any other tile."""
    accumulators = zero_accumulators(C)
    for _ in range(steps // C.overlap):
        accumulators, place = several_steps(ring, accumulators, place, C.overlap, GROUP, C)
    if C.overlap > 1:
        for _ in range(steps % C.overlap):
            accumulators, place = several_steps(ring, accumulators, place, 1, GROUP, C)
    return accumulators, place


@jit
def stage_before(place, C: gl.constexpr):
    """Not kept in a variable: Triton 3.6 takes one whose first new value is its old one for a constant of the loop."""
    return gl.where(place[0] == 0, C.stages, place[0]) - 1


@jit
def direct(ring, steps, place, GROUP: gl.constexpr, C: gl.constexpr):
    """16-bit floats and int8, whose sums stay in the instruction. A stage is released once the next has started."""
    # One wide product reads x once. Triton has none of 256 columns for integers.
    JOINED: gl.constexpr = C.w.boxes == 2 and not C.swapped and C.accumulator == gl.float32
    pending = (zeros(2 * C.w.rows, C),) if JOINED else zero_accumulators(C)
    for step in range(steps):
        await_stage(ring, place)
        if JOINED:
            w = reinterpret(ring[1], ring[1].dtype, [C.stages, 2 * C.w.rows, C.step], ring[1].layout).index(place[0])
            x = ring[0].index(place[0] * C.x.boxes + GROUP)
            pending = (warpgroup_mma(x, w.permute((1, 0)), pending[0], is_async=True),)
        else:
            started = ()
            for box in gl.static_range(C.w.boxes):
                started += (start_product(ring, place[0], pending[box], box, GROUP, C, True),)
            pending = started
        pending = await_products(pending, len(pending))
        release(ring, stage_before(place, C), step > 0)
        place = advance(place, C)
    accumulators = await_products(pending, 0)
    release(ring, stage_before(place, C))
    if JOINED:
        MMA: gl.constexpr = zeros(C.w.rows, C).type.layout
        left, right = gl.split(accumulators[0].reshape(SLAB, 2, C.w.rows).permute(0, 2, 1))
        accumulators = (gl.convert_layout(left, MMA, True), gl.convert_layout(right, MMA, True))
    return accumulators, place
