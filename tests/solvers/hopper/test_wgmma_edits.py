"""The edits of the PTX that make one wgmma of several, and move an operand."""

import re

import pytest

from convtune.solvers.hopper.kernels.wgmma_edits import join_products, move_operands

MARK = "// join 2 products, 2048 bytes apart, into 24 columns\n"


def product(part, left="%rd"):
    sums = ",".join(f"%r{8 * part + n}" for n in range(8))
    steps = (
        f"wgmma.mma_async.sync.aligned.m64n16k16.f32.f16.f16 {{{sums}}},"
        f" {left}{step}, %rd{part + 1}{step}, %p1, 1, 1, 0, 1;\n"
        for step in range(2)
    )
    return f"wgmma.fence.sync.aligned;\n{''.join(steps)}wgmma.commit_group.sync.aligned;\n"


def test_each_step_takes_the_first_parts_operands_and_the_sums_of_its_columns():
    joined = join_products(f"{MARK}{product(0)}mov.b32 %r8, 0;\n{product(1)}")
    sums = ",".join(f"%r{n}" for n in range(12))
    wide = f"wgmma.mma_async.sync.aligned.m64n24k16.f32.f16.f16 {{{sums}}}"
    assert re.findall(r"(?:wgmma|or|mov)\.[^;]*", joined) == [
        "mov.b32 %r8, 0",
        "wgmma.fence.sync.aligned",
        f"or.b64 %right, %rd10, {128 << 16}",
        f"{wide}, %rd0, %right, %p1, 1, 1, 0, 1",
        f"or.b64 %right, %rd11, {128 << 16}",
        f"{wide}, %rd1, %right, %p1, 1, 1, 0, 1",
        "wgmma.commit_group.sync.aligned",
    ]


def test_a_joined_product_is_moved_as_its_first_part_was():
    first, second = (f"// move the left operand by {change}\n" for change in (8, 88))
    moved = move_operands(join_products(MARK + first + product(0) + second + product(1)))
    assert re.findall(r"add\.s64 ([^;]*)", moved) == ["%moved, %rd0, 8", "%moved, %rd1, 8"]
    assert moved.count("}, %moved, %right, %p1") == 2


@pytest.mark.parametrize("rest", ["", product(0).replace("%rd0,", "{%r1, %r2},")])
def test_a_move_with_no_descriptor_to_change_is_an_error(rest):
    with pytest.raises(ValueError, match="unknown"):
        move_operands("// move the left operand by 8\n" + rest)


def test_a_kernel_with_no_mark_is_left_alone():
    assert join_products(product(0) + product(1)) == product(0) + product(1)


@pytest.mark.parametrize(
    "rest",
    [
        "",
        product(1, left="%rd9"),
        f"@%p2 bra $L__BB0_2;\n{product(1)}",
        f"$L__BB0_2:\n{product(1)}",
        f"mov.b32 %r99, %r7;\n{product(1)}",
        f"wgmma.wait_group.sync.aligned 1;\n{product(1)}",
    ],
    ids=["too few", "another left operand", "a branch", "a label", "a read of the sums", "a wait"],
)
def test_products_that_are_no_plain_run_are_an_error(rest):
    with pytest.raises(ValueError, match="unknown"):
        join_products(MARK + product(0) + rest)
