"""A plug-in whose one compiled launch scales four filters by one pixel, with planted faults."""

import os
from string import Template

import convtune

SOURCE = Template("""
stream.executable private @kernel {
  stream.executable.export public @scale workgroups() -> (index, index, index) {
    %one = arith.constant 1 : index
    stream.return %one, %one, %one : index, index, index
  }
  builtin.module {
    func.func @scale(%xb: !stream.binding, %wb: !stream.binding, %yb: !stream.binding) {
      %c0 = arith.constant 0 : index
      %x = stream.binding.subspan %xb[%c0] : !stream.binding -> memref<1xf32>
      %w = stream.binding.subspan %wb[%c0] : !stream.binding -> memref<4xf32>
      %y = stream.binding.subspan %yb[%c0] : !stream.binding -> memref<4xf32>
      %pixel = memref.load %x[%c0] : memref<1xf32>
      %pixels = vector.broadcast %pixel : f32 to vector<4xf32>
      %filters = vector.load %w[%c0] : memref<4xf32>, vector<4xf32>
      %product = arith.mulf %pixels, %filters : vector<4xf32>
      vector.store %product, %y[%c0] : memref<4xf32>, vector<4xf32>
      $fault
      return
    }
  }
}
func.func @main(%x: tensor<1xf32>, %w: tensor<4xf32>,
                %y: tensor<4xf32> {iree.abi.output = 0 : index}) -> tensor<4xf32> {
  %result = flow.dispatch @kernel::@scale(%x, %w, %y)
      : (tensor<1xf32>, tensor<4xf32>, tensor<4xf32>) -> %y
  return %result : tensor<4xf32>
}
""")


def store_nine(buffer, size, index):
    return f"""
      %nine = arith.constant 9.5 : f32
      %index = arith.constant {index} : index
      memref.store %nine, %{buffer}[%index] : memref<{size}xf32>
    """


FAULTS = {
    "none": "",
    "mismatch": store_nine("y", 4, 2),
    "writes_past": store_nine("y", 4, 4),
    "changes_input": store_nine("w", 4, 1),
    "segfault": store_nine("y", 4, 1 << 45),
    "drops_fractions": """
      %whole = arith.fptosi %product : vector<4xf32> to vector<4xi32>
      %cut = arith.sitofp %whole : vector<4xi32> to vector<4xf32>
      vector.store %cut, %y[%c0] : memref<4xf32>, vector<4xf32>
    """,
    "flaky": f"""
      %cycles = llvm.call_intrinsic "llvm.readcyclecounter"() : () -> i64
      %prime = arith.constant 1009 : i64
      %half = arith.constant 500 : i64
      %draw = arith.remui %cycles, %prime : i64
      %is_unlucky = arith.cmpi ult, %draw, %half : i64
      scf.if %is_unlucky {{ {store_nine("y", 4, 2)} }}
    """,
    "bad_ir": "no.such_operation",
    "compiler_aborts": "",
}


class Aborting(str):
    def encode(self):
        os.abort()


class PlantedIr(convtune.Solver):
    name = "planted_ir"
    devices = ("cpu",)
    space = {"fault": tuple(FAULTS)}  # noqa: RUF012

    def configs(self, problem, target):
        return [{"fault": fault} for fault in FAULTS]

    def kernel(self, problem, config, target):
        arguments = {role: convtune.Pointer(role, problem.x_type) for role in "xwy"}
        source = SOURCE.substitute(fault=FAULTS[config["fault"]])
        launches = [convtune.Launch(source, arguments)]
        if config["fault"] == "compiler_aborts":
            launches.append(convtune.Launch(Aborting(source), arguments, name="second"))
        return convtune.Kernel(launches)
