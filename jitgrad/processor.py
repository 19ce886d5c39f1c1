"""Which CPU this is. Both the passes and the back end suit their code to it."""

import functools

import llvmlite.binding as llvm


@functools.cache
def cpu() -> tuple[str, str, str]:
    """The triple, the CPU's name and its features."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def has_only_avx2() -> bool:
    features = set(cpu()[2].split(","))
    return {"+avx2", "+fma"} <= features and "+avx512f" not in features
