"""Compile PrRoIPool's kernels for sm_90 into Triton's cache. Needs no GPU."""

import runpy
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

LEVEL_COUNT = 4


def compile_kernel(kernel, config, dtype="bf16", channels_last=False):
    types = dict.fromkeys(("heights", "widths", "scales"), ("fp32",) * LEVEL_COUNT)
    types |= dict(maps=(f"*{dtype}",) * LEVEL_COUNT, output=f"*{dtype}", grad_output=f"*{dtype}")
    types |= dict(grad_maps=("*fp32",) * LEVEL_COUNT, grad_rois="*fp32")
    types |= dict(rois="*fp32", levels="*i64", image_count="i32", shift="fp32")
    constants = dict(CHANNELS=256, ROW_BINS=7, COLUMN_BINS=7, CHANNELS_LAST=channels_last)
    constants |= {name: value for name, value in config.items() if name in kernel.arg_names}
    options = {name: value for name, value in config.items() if name not in kernel.arg_names}
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    return triton.compile(triton.compiler.ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32), options)


if __name__ == "__main__":
    # Importing the package would load torch and mmdet, which takes longer than the compilation.
    module = runpy.run_path(str(Path(__file__).parents[2] / "noisy_det/ops/triton_kernels.py"))
    compile_kernel(module["forward_kernel"], module["FORWARD_CONFIG"])
    compile_kernel(module["backward_kernel"], module["BACKWARD_CONFIG"])
