"""A bias added as the matrix product leaves the registers."""

from gpt_static.backend.fusion.rewriter import Rewriter, producer
from gpt_static.backend.graph import Operation, Value, dtype_of

FLOATS = ("float32", "bfloat16", "float16")


def matrix_product(value: Value) -> Operation | None:
    """The matmul of two matrices that makes `value` for one reader."""
    op = producer(value, "pd_op.matmul")
    if op is None or dtype_of(value) not in FLOATS or any(len(x.shape) != 2 for x in op.operands_source()):
        return None
    return op


def transposes(matmul: Operation) -> tuple[bool, bool]:
    attributes = matmul.attrs()
    return attributes["transpose_x"], attributes["transpose_y"]


def matmul_bias(rewriter: Rewriter, add: Operation) -> None:
    """add(matmul(x, w), bias)"""
    product, bias = add.operands_source()
    matmul = matrix_product(product)
    if matmul is None or list(bias.shape) != [product.shape[1]] or bias.dtype != product.dtype:
        return
    if rewriter.can_merge([matmul, add]):
        (y,) = rewriter.insert(add, "matmul_bias", *matmul.operands_source(), bias, *transposes(matmul))
        rewriter.retire([matmul, add], (add.result(0), y))
