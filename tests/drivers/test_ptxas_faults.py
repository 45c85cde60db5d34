"""The instruction that ptxas miscompiles comes out right once it has been edited."""

import re
import subprocess

import pytest

from convtune.drivers.compilers.ptxas_faults import unpair_sums

triton = pytest.importorskip("triton")

UPPER_HALF_PLUS_THREE = """
.version 8.0
.target sm_90a
.address_size 64
.visible .entry kernel(.param .u64 memory) {
    .reg .b64 %rd1; .reg .b32 %r<6>; .reg .b16 %rs<4>;
    ld.param.u64 %rd1, [memory];
    ld.global.u16 %rs1, [%rd1];
    mov.b32 %r1, {%rs2, %rs1};
    and.b32 %r2, %r1, 0x00ff00ff;
    mov.b32 %r3, 0x00030002;
    add.s16x2 %r4, %r2, %r3;
    mov.b32 {_, %rs3}, %r4;
    cvt.u32.u16 %r5, %rs3;
    st.global.u32 [%rd1], %r5;
    ret;
}
"""


def test_the_constant_of_an_upper_sum_reaches_the_machine_code(tmp_path):
    tools, source, binary = triton.knobs.nvidia, tmp_path / "sum.ptx", tmp_path / "sum.cubin"
    source.write_text(unpair_sums(UPPER_HALF_PLUS_THREE))
    subprocess.run([tools.ptxas.path, "-arch", "sm_90a", source, "-o", binary], check=True)
    listing = subprocess.check_output([tools.nvdisasm.path, "-c", binary], text=True)
    assert re.findall(r"ADD\S* R\d+, R\d+, (0x\w+)", listing) == ["0x3"]
