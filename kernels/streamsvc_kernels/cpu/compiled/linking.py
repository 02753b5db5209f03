"""Functions that are written in LLVM IR alone, and linked into a kernel after Numba has finished with it.

Numba would optimise such a function twice, and generate its code once more than is needed. For an unrolled
inner loop, that takes most of the compiler's time and gains nothing.
"""

from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils

_waiting: list[ir.Module] = []


def call_linked(builder: Any, function: ir.Function, arguments: list[Any]) -> None:
    """Call a function that has a module to itself."""
    _waiting.append(function.module)
    llvm.add_symbol(function.name, 1)  # Numba loads its own copy of the kernel, which is never run
    builder.call(cgutils.get_or_insert_function(builder.module, function.ftype, function.name), arguments)


def link_into(kernel: Any, machine: Any) -> None:
    """Add the functions that have been called since the last kernel."""
    while _waiting:
        kernel.link_in(simplified(_waiting.pop(), machine))


def simplified(source: ir.Module, machine: Any) -> Any:
    """The parsed module, with its variables in registers and its addresses tidied."""
    module = llvm.parse_assembly(str(source))
    module.triple = machine.triple
    module.data_layout = str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module
