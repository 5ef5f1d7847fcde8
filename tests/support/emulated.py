"""A CPU launch compiled for another processor, as a program of its own that this one or an emulator runs.

The program holds the launch's kernels, records and tensors, runs them on one thread, and gives the last tensor.
"""

import ctypes
import platform
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import torch
from llvmlite import binding

from fewbits._kernels.cpu.jit import compile, host
from fewbits._kernels.cpu.jit.launch import Job

binding.initialize_all_targets()
binding.initialize_all_asmprinters()
HOST_FEATURES = set(binding.get_host_cpu_features().flatten().split(",")) if platform.system() == "Linux" else set()


class Processor(NamedTuple):
    triple: str
    name: str  # LLVM's
    features: str
    instruction: str  # that its integer GEMMs must hold
    model: str | None  # the emulator's, if it has one

    @property
    def is_arm(self):
        return self.triple.startswith("aarch64")

    @property
    def is_native(self):
        return not self.is_arm and set(self.features.split(",")) <= HOST_FEATURES

    @property
    def tools(self):
        return () if self.is_arm else ("ld", "as") if self.is_native else ("bochs", "ld", "as")

    @property
    def can_run(self):
        is_modelled = self.is_arm or (self.model and platform.machine() == "x86_64")
        return (self.is_native or is_modelled) and all(map(shutil.which, self.tools))

    def become_the_host(self, monkeypatch):
        features = set(self.features.split(","))
        own = {"TRIPLE": self.triple, "NAME": self.name, "FEATURES": self.features, "PERMUTES": not self.is_arm}
        for name, value in (own | {"INTEGER_DOT": host.integer_dot(features), "CONVERTS_HALVES": True}).items():
            monkeypatch.setattr(host, name, value)


X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
AVX512 = "+avx2,+avx512f,+avx512bw,+avx512vl"
PROCESSORS = [
    Processor(X86, "haswell", "+avx2", "vpmaddubsw.*ymm", None),
    Processor(X86, "skylake-avx512", AVX512, "vpmaddubsw.*zmm", "corei7_skylake_x"),
    Processor(X86, "icelake-client", AVX512 + ",+avx512vnni,+gfni", "vpdpbusd.*zmm", "corei7_icelake_u"),
    Processor(X86, "alderlake", "+avx2,+avxvnni", "{vex}\\s+vpdpbusd.*ymm", None),
    Processor(ARM, "neoverse-n1", "+neon,+dotprod", "sdot", "UC_CPU_ARM64_MAX"),
    Processor(ARM, "cortex-a72", "+neon", "smull|smlal", "UC_CPU_ARM64_A72"),
]


class Program:
    """Its function `main` runs the launch. `result` points to the last tensor, of `result_size` bytes."""

    def __init__(self, launch, tensors):
        target = binding.Target.from_triple(host.TRIPLE)
        self.machine = target.create_target_machine(host.NAME, host.FEATURES, opt=2, codemodel="small", reloc="static")
        self._lines, self._kernels, self._modules = [], {}, []
        scratch = self._add(f"[{launch.workspace} x i8] zeroinitializer")
        layout, kernel = map(self._field, launch._parts)
        places = [0 if each is None else self._tensor(each) for each in tensors]
        fields = Job(*[0] * len(Job._fields))._replace(workers=1, scratch=scratch, layout=layout, kernel=kernel)
        job = self._record([*fields, *places])
        self._lines += [f"define void @main() {{ call void {kernel}(i64 {_integer(job)}) ret void }}"]
        self._lines += [
            f"@result = dso_local global ptr {places[-1]}",
            f"@result_size = dso_local global i64 {tensors[-1].nbytes}",
        ]
        self.module = binding.parse_assembly("\n".join(self._lines))
        self.module.triple, self.module.data_layout = host.TRIPLE, str(self.machine.target_data)
        for each in self._modules:
            self.module.link_in(each)

    def _add(self, initializer):
        self._lines.append(f"@g{len(self._lines)} = dso_local global {initializer}, align 64")
        return f"@g{len(self._lines) - 1}"

    def _record(self, fields):
        return self._add(f"[{len(fields)} x i64] [{', '.join(f'i64 {_integer(each)}' for each in fields)}]")

    def _tensor(self, tensor):
        assert tensor.storage_offset() == 0
        content = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage()).numpy().tobytes()
        escaped = "\\" + content.hex("\\")
        return self._add(f'[{len(content)} x i8] c"{escaped}"')

    def _field(self, field):
        if isinstance(field, int):
            return int(field)
        if not callable(field):
            return self._record([*map(self._field, field)])
        if field.args not in self._kernels:
            name = self._kernels[field.args] = f"kernel{len(self._kernels)}"
            self._modules.append(compile._optimized(self.machine, *field.args))
            self._modules[-1].get_function("kernel").name = name
            self._lines.append(f"declare dso_local void @{name}(i64)")
        return f"@{self._kernels[field.args]}"

    def assembly(self):
        return self.machine.emit_assembly(self.module)


def _integer(field):
    return f"ptrtoint (ptr {field} to i64)" if isinstance(field, str) else field


ON_X86_LINUX = """
    .text
    .globl _start
_start:
    call main
    mov $1, %edi
    mov result, %rsi
    mov result_size, %rdx
    mov $1, %eax  # write
    syscall
    xor %edi, %edi
    mov $60, %eax  # exit
    syscall
"""
# With no system under it. It prints a letter for each four bits to Bochs' console, and switches the machine off.
ON_BARE_METAL = """
    .section .start, "ax"
    mov $0x1000000, %rsp
    call main
    mov result, %rsi
    mov result_size, %rcx
    mov $'<', %al
    out %al, $0xe9
1:  .irp shift, 4, 0
    mov (%rsi), %al
    shr $\\shift, %al
    and $15, %al
    add $'a', %al
    out %al, $0xe9
    .endr
    inc %rsi
    loop 1b
    mov $'>', %al
    out %al, $0xe9
    mov $0x8900, %dx
    .irp letter, 83, 104, 117, 116, 100, 111, 119, 110  # Shutdown
    mov $\\letter, %al
    out %al, %dx
    .endr
    hlt
"""
# The whole firmware: from reset to 64-bit mode, with the first gigabyte mapped and the vector registers on.
FIRMWARE = """
    .code16
start:
    movl $0x2003, 0x1000
    movl $0x3003, 0x2000
    mov $0x3000, %di
    mov $0x83, %eax
1:  mov %eax, (%di)
    add $0x200000, %eax
    add $8, %di
    cmp $0x4000, %di
    jb 1b
    mov $0x1000, %eax
    mov %eax, %cr3
    mov $0x40620, %eax
    mov %eax, %cr4
    mov $0xc0000080, %ecx
    rdmsr
    or $0x100, %eax
    wrmsr
    lgdtl %cs:table - start
    mov $0x80000023, %eax
    mov %eax, %cr0
    ljmpl $8, $0xf0000 + long - start
    .code64
long:
    xor %ecx, %ecx
    xor %edx, %edx
    mov $0xe7, %eax
    xsetbv
    mov $0x100000, %eax
    jmp *%rax
table:
    .word 15
    .long 0xf0000 + table - start
    .word 0
    .quad 0x00af9b000000ffff
    .org 0xfff0
    .code16
    ljmp $0xf000, $0
    .org 0x10000
"""
SCRIPT = "SECTIONS { . = 0x100000; .text : { *(.start) *(.text* .rodata* .data* .bss*) } /DISCARD/ : { *(*) } }"
MACHINE = """
cpu: model={model}, reset_on_triple_fault=0
megs: 32
romimage: file=firmware
optramimage1: file=program, address=0x100000
display_library: term
port_e9_hack: enabled=1
speaker: enabled=0
sound: driver=dummy
"""


PAGE, STACK, RETURN = 4096, 1 << 20, 4096  # which is where the stack starts, and no code lies


def _run_on_arm(model, program):
    """It is linked in this process, whose pages Unicorn is given as it comes to them."""
    import unicorn
    from unicorn import arm64_const as arm

    engine = binding.create_mcjit_compiler(program.module, program.machine)
    engine.finalize_object()
    emulator = unicorn.Uc(unicorn.UC_ARCH_ARM64, unicorn.UC_MODE_ARM, getattr(arm, model))

    def share(emulator, access, address, *_):
        emulator.mem_map_ptr(address & -PAGE, PAGE, unicorn.UC_PROT_ALL, address & -PAGE)
        return True

    emulator.hook_add(unicorn.UC_HOOK_MEM_UNMAPPED, share)
    emulator.mem_map(RETURN, STACK)
    emulator.reg_write(arm.UC_ARM64_REG_SP, RETURN + STACK)
    emulator.reg_write(arm.UC_ARM64_REG_LR, RETURN)
    emulator.emu_start(engine.get_function_address("main"), RETURN)
    result, size = (ctypes.c_int64.from_address(engine.get_global_value_address(e)) for e in ("result", "result_size"))
    return ctypes.string_at(result.value, size.value)


def run(processor, program, assembly, folder: Path):
    """The bytes of the program's result."""

    def call(*command, text=""):
        return subprocess.run(command, input=text.encode(), cwd=folder, capture_output=True, timeout=30)

    def build(*command, text=""):
        done = call(*command, text=text)
        assert done.returncode == 0, done.stderr.decode()

    if processor.is_native:
        build("as", "-o", "program.o", text=assembly + ON_X86_LINUX)
        build("ld", "program.o", "-o", "program")
        return call("./program").stdout
    if processor.is_arm:
        return _run_on_arm(processor.model, program)
    (folder / "script").write_text(SCRIPT)
    (folder / "machine").write_text(MACHINE.format(model=processor.model))
    for name, source, placed in (("firmware", FIRMWARE, "-Ttext=0"), ("program", assembly + ON_BARE_METAL, "-Tscript")):
        build("as", "-o", f"{name}.o", text=source)
        build("ld", placed, "--oformat=binary", "-e0", f"{name}.o", "-o", name)
    done = call("env", "TERM=dumb", "bochs", "-q", "-f", "machine", text="continue\nquit\n")
    letters = re.search("<([a-p]{8,})>", done.stdout.decode())
    assert letters, done.stdout.decode()[-1000:] + done.stderr.decode()[-2000:]
    return bytes.fromhex(letters[1].translate(str.maketrans("abcdefghijklmnop", "0123456789abcdef")))
