"""The operator sets that the scripts are written in."""

from onnxscript import opset20, script
from onnxscript.values import Opset

op = opset20
"""ONNX's standard operators."""

parts = Opset("vmffl", 1)
"""The scripts and the two networks. They are all inlined, so a file has only standard operators."""

graph_part = script(parts, default_opset=op)
"""The decorator that compiles a script."""
