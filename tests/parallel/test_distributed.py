"""Two ranks on gloo match one process. One pair of processes runs every case, from distributed_cases.py."""

import multiprocessing
import os
import queue

import pytest


def on_rank(name, *args):
    """Only the ranks pay for importing PyTorch's distributed packages."""
    import distributed_cases

    return getattr(distributed_cases, name)(*args)


def on_both(pools, arguments):
    outcomes = queue.Queue()
    for rank, pool in enumerate(pools):
        pool.apply_async(on_rank, arguments(rank), callback=outcomes.put, error_callback=outcomes.put)
    for _ in pools:
        if error := outcomes.get(timeout=300):
            raise error


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pools = []

    def stop():
        while pools:
            pools.pop().terminate()

    def run(*case):
        try:
            if not pools:
                store = os.fspath(tmp_path_factory.mktemp("ranks") / "store")
                pools.extend(multiprocessing.get_context("spawn").Pool(1) for _ in range(2))
                on_both(pools, lambda rank: ("join", rank, store))
            on_both(pools, lambda rank: ("run", *case))
        except BaseException:
            stop()  # the other rank may be waiting in a collective
            raise

    yield run
    stop()


@pytest.mark.parametrize("how", ["ddp", "fsdp", "tp", "tp+fsdp"])
def test_blocks_match_the_whole_batch(ranks, how):
    ranks("blocks_match_the_whole_batch", how)


@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_delayed"])
@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_tensor_scales_are_each_ranks_own(ranks, how, recipe):
    ranks("tensor_scales_are_each_ranks_own", how, recipe)


@pytest.mark.parametrize("how", ["ddp", "fsdp", "tp"])
def test_a_synced_history_matches_the_whole_batch(ranks, how):
    ranks("a_synced_history_matches_the_whole_batch", how)


def test_mixed_precision_matches_a_bfloat16_model(ranks):
    ranks("mixed_precision_matches_a_bfloat16_model")


@pytest.mark.parametrize("trainable", [True, False])
@pytest.mark.parametrize("how", ["ddp", "fsdp", "tp", "tp+fsdp"])
def test_a_checkpoint_restores_a_model_built_on_meta(ranks, how, trainable, tmp_path):
    ranks("a_checkpoint_restores_a_model_built_on_meta", how, trainable, tmp_path)


@pytest.mark.parametrize("how", ["ddp", "fsdp"])
def test_frozen_layers_stay_as_they_are(ranks, how):
    ranks("frozen_layers_stay_as_they_are", how)


@pytest.mark.parametrize("recipe", ["fp8", "int4_weights"])
def test_ddp_leaves_the_codes_of_16_bit_weights(ranks, recipe):
    ranks("ddp_leaves_the_codes_of_16_bit_weights", recipe)


def test_a_collective_writes_to_a_weight(ranks):
    ranks("a_collective_writes_to_a_weight")


@pytest.mark.parametrize("rows", [320, 145])
@pytest.mark.parametrize("recipe", ["fp8", "fp8_tensor", "int4_weights", "nvfp4", "mxfp4"])
def test_fsdp_shards_frozen_weights(ranks, recipe, rows, tmp_path):
    ranks("fsdp_shards_frozen_weights", recipe, rows, tmp_path)


def test_fsdp_takes_a_transposed_weight(ranks):
    ranks("fsdp_takes_a_transposed_weight")


@pytest.mark.parametrize("count", [1, 2])
def test_fsdp_shards_an_adapted_mixture(ranks, count):
    ranks("fsdp_shards_an_adapted_mixture", count)


@pytest.mark.parametrize("kind", ["fp8", "fp8_row", "nvfp4", "int4_weights", "calibrated"])
@pytest.mark.parametrize("style", ["column", "row"])
def test_a_frozen_shard_is_exact(ranks, style, kind):
    ranks("a_frozen_shard_is_exact", style, kind)


@pytest.mark.parametrize(("sequence", "transposed"), [(False, False), (True, False), (False, True)])
@pytest.mark.parametrize("style", ["column", "row"])
def test_a_trainable_shard_matches(ranks, style, sequence, transposed):
    ranks("a_trainable_shard_matches", style, sequence, transposed)


def test_gradients_pass_through_frozen_shards(ranks):
    ranks("gradients_pass_through_frozen_shards")


def test_current_scales_are_each_shards_own(ranks):
    ranks("current_scales_are_each_shards_own")


@pytest.mark.parametrize("bias", [False, True])
def test_neighbours_are_sharded_apart(ranks, bias):
    ranks("neighbours_are_sharded_apart", bias)


def test_other_layers_and_layouts_work(ranks):
    ranks("other_layers_and_layouts_work")


@pytest.mark.parametrize(("recipe", "trainable"), [("fp8", False), ("fp8_delayed", True)])
def test_blocks_compiled_one_by_one_share_a_graph(ranks, recipe, trainable):
    ranks("blocks_compiled_one_by_one_share_a_graph", recipe, trainable)


def test_saving_frozen_shards_whole_is_refused(ranks, tmp_path):
    ranks("saving_frozen_shards_whole_is_refused", tmp_path)


def test_bad_shards_are_refused(ranks):
    ranks("bad_shards_are_refused")


@pytest.mark.parametrize("how", ["ddp", "fsdp", "tp"])
def test_the_example_learns(ranks, how, tmp_path):
    ranks("the_example_learns", how, tmp_path)
