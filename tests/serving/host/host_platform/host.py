import torch
from vllm.platforms.cpu import CpuPlatform


class Host(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None  # NUMA binding

    @classmethod
    def register_triton_kernel_overrides(cls):
        pass

    @classmethod
    def check_and_update_config(cls, config):
        """It keeps what vLLM's CPU platform turns off: piecewise compiling, and chunks and prefixes for MLA."""
        import vllm.v1.worker.cpu.shm  # noqa: F401  which stands in for `torch.accelerator`
        from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
        from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

        FixFunctionalizationPass.__call__ = lambda *_: None  # it is about the compiled extensions' operators
        # As on a GPU, experts run inside an operator.
        MoERunner._select_forward = lambda self: (
            torch.ops.vllm.moe_forward if self._shared_experts is None else torch.ops.vllm.moe_forward_shared
        )
        compilation, scheduler, cache = config.compilation_config, config.scheduler_config, config.cache_config
        compilation.custom_ops = ["none"]  # the PyTorch forms of RoPE, norms and activations
        compilation.compile_sizes = []
        for name in ("fuse_norm_quant", "fuse_act_quant"):  # passes that emit compiled operators
            setattr(compilation.pass_config, name, False)
        config.kernel_config.enable_jit_warmup = False  # of a grammar kernel that the interpreter cannot run
        piecewise = compilation.mode, compilation.backend, True
        chunks, prefixes = (
            (scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens),
            cache.enable_prefix_caching,
        )
        super().check_and_update_config(config)
        compilation.mode, compilation.backend, compilation.ir_enable_torch_wrap = piecewise
        (scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens), cache.enable_prefix_caching = (
            chunks,
            prefixes,
        )
