"""Compiling a function that is vector code throughout.

It needs neither Numba's type inference nor most of LLVM's passes, which would take ten times as long.
"""

import ctypes
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any, NamedTuple

from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

from fewbits._kernels.cpu.jit import host
from fewbits._kernels.cpu.jit.simd import SIGNATURE, Value


class Native(NamedTuple):
    """A function of one address."""

    address: int
    ctypes: Any
    engine: Any  # owns the machine code


def deferred(emit: Callable[..., None], *constants: Hashable) -> Callable[[], Native]:
    """What compiles `emit(*constants, address)` when it is first wanted, once for the process."""
    return partial(_compile, emit, *constants)


@cache
def _compile(emit: Callable[..., None], *constants: Hashable) -> Native:
    source = ir.Module()
    source.triple = binding.get_process_triple()
    function = ir.Function(source, SIGNATURE, "kernel")
    function.attributes.add("nounwind")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(*constants, Value(builder, function.args[0]))
    builder.ret_void()

    with global_compiler_lock:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        target = binding.Target.from_triple(source.triple)
        machine = target.create_target_machine(cpu=host.NAME, features=host.FEATURES, opt=2, jit=True)
        source.data_layout = str(machine.target_data)
        module = binding.parse_assembly(str(source))
        module.verify()
        passes = binding.create_new_function_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        options = binding.create_pipeline_tuning_options(speed_level=1)
        passes.run(module.get_function("kernel"), binding.create_pass_builder(machine, options))
        engine = binding.create_mcjit_compiler(module, machine)
        engine.finalize_object()
        address = engine.get_function_address("kernel")
    return Native(address, ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address), engine)
