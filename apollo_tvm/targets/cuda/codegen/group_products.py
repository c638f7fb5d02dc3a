"""Write the function for one form of Hopper's `wgmma`. Its PTX names each of up to 128 registers of sums."""

from __future__ import annotations

from dataclasses import dataclass

from apollo_tvm.targets.cuda.tensor_cores import Mma

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32", "int8": "s8", "uint8": "u8"}
_FUNCTION = """
__device__ __forceinline__ void {name}({sum}* c, {left} a, unsigned long long b, bool adds) {{
#ifdef __CUDACC__
  asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{last}, 0; {instruction}; }}"
               : {outputs}
               : {inputs}, "l"(b), "r"((int)adds));
#else
  emulator::ptx::group_product({{{form}}}, c, a, b, adds);
#endif
}}
"""


@dataclass(frozen=True)
class GroupProduct:
    """c[64 × columns] (+)= a * b, across four warps. It is complete when it has been closed and awaited."""

    mma: Mma
    columns: int
    left_is_transposed: bool | None
    """None if the left operand is in registers. Otherwise each is a description of shared memory."""
    right_is_transposed: bool

    @property
    def name(self) -> str:
        ways = {None: "r", False: "n", True: "t"}
        layouts = ways[self.left_is_transposed] + ways[self.right_is_transposed]
        return f"apollo_group_{self.mma.function}_{self.columns}_{layouts}"

    @property
    def definition(self) -> str:
        mma, count, in_registers = self.mma, self.columns // 2, self.left_is_transposed is None
        is_float, types = "float" in mma.left, [_PTX_TYPES[each] for each in (mma.left, mma.right)]
        left = [f'"r"(a[{n}])' for n in range(4)] if in_registers else ['"l"(a)']
        last = count + len(left) + 1
        operands = [
            _vector(0, count),
            _vector(count, 4) if in_registers else f"%{count}",
            f"%{last - 1}",
            "adds",
        ]
        transposes = [str(int(bool(each))) for each in (self.left_is_transposed, self.right_is_transposed)]
        operands += ["1", "1"] * is_float + transposes[in_registers:] * mma.loads_transposed
        shape = f"m64n{self.columns}k{mma.depth}.{'f32' if is_float else 's32'}.{'.'.join(types)}"
        return _FUNCTION.format(
            name=self.name,
            sum="float" if is_float else "int",
            left="const unsigned*" if in_registers else "unsigned long long",
            last=last,
            instruction=f"wgmma.mma_async.sync.aligned.{shape} {', '.join(operands)}",
            outputs=", ".join(f'"+{"f" if is_float else "r"}"(c[{n}])' for n in range(count)),
            inputs=", ".join(left),
            form=", ".join([str(self.columns), *(f'"{each}"' for each in types), *transposes]),
        )


def _vector(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{n}" for n in range(first, first + count)) + "}"
