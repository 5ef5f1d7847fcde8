"""From a problem and a tile to the launches that stage x and multiply."""

from fewbits._kernels.common.gemm import split_k
from fewbits._kernels.common.gemm.arguments import Arguments, gemm_plan, most_tiles
from fewbits._kernels.common.gemm.scale_placement import factored
from fewbits._kernels.hopper.gemm.config import dense_order, joins_columns, reserved_bytes
from fewbits._kernels.hopper.gemm.operands import as_matrix, decoded_dtype
from fewbits._kernels.hopper.gemm.tile_configs import STEP, Choice
from fewbits._kernels.hopper.gemm.tile_scheduler import COUNTER, launch_options
from fewbits._kernels.hopper.gemm.wgmma_rs import permute_activations as staging
from fewbits._kernels.hopper.gemm.wgmma_rs.config import configure, decoding, stage_of
from fewbits._kernels.hopper.gemm.wgmma_rs.kernel import decoded_gemm
from fewbits._kernels.problems import Gemm, Plan
from fewbits._kernels.runtime.launch import Launch
from fewbits._kernels.runtime.pdl import pdl_mode
from fewbits._kernels.runtime.target import Target


def plan_gemm(given: Gemm, target: Target, choice: Choice, name: str, reason: str) -> Plan:
    (tile, splits), dtype = choice, decoded_dtype(given)
    assert dtype
    problem = factored(given, dtype)
    arguments, weights = Arguments(problem, target), [as_matrix(problem, each) for each in problem.w]
    stage = stage_of(problem, tile)
    stages = min((target.shared_memory - reserved_bytes(tile, joins_columns(problem))) // stage.nbytes, tile.stages)
    inputs = staging.matrix(problem, dtype, tile.rows, stage.spans * STEP)
    config = configure(problem, arguments, tile, stages, decoding(given, arguments, dtype), pdl_mode(target))
    tiles, part = most_tiles(problem, tile.rows, tile.columns), tile.rows * tile.width // tile.warpgroups
    scratch = COUNTER if problem.groups else split_k.scratch_layout(tiles * tile.warpgroups, splits, part)
    values = arguments.common(splits, scratch) | {
        "x": inputs.descriptor(tile.rows, STEP),
        "w": weights[0].descriptor(tile.columns, stage.row_bytes),
        "second_w": weights[1].descriptor(tile.columns, stage.row_bytes) if weights[1:] else None,
        "x_group": inputs.group_rows,
        "w_group": weights[0].group_rows,
        "second_group": weights[-1].group_rows,
        "items": tiles * splits,
        "K": problem.depth,
        "order": dense_order(problem, tile),
        "C": config,
    }
    programs = min(tiles * splits, target.num_sms)
    launch = Launch(decoded_gemm, programs, values, pdl_mode(target), **launch_options(target, tile.warpgroups))
    sizes = {"m": tile.rows, "n": tile.width, "k": stage.spans * STEP, "splits": splits, "stages": stages}
    plan = gemm_plan("hopper", name, sizes | {"programs": programs}, reason, launch, scratch)
    return staging.before(plan, problem, target, inputs, scratch)
