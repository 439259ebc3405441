"""What a wide model's linear layers allocate, which make their inputs again from a recipe."""

from glassformer.costing.walk.adapted import frozen_linear
from glassformer.costing.walk.ops import Ops
from glassformer.costing.walk.tape import Tensor


def lean_linear(ops: Ops, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """It keeps what its input follows from, and casts its operands without autocast's cache."""
    if not (x.recipe and weight.node):
        return frozen_linear(ops, x, weight, bias)
    inputs = [ops.cast(each, ops.computed) for each in (x, weight, bias) if each]
    flops = 2 * ops.sizes[x.spec.rows] * ops.sizes[weight.spec.formula]
    result = inputs[0].spec._replace(columns=weight.spec.rows)
    gradients, saves = [each.spec for each in inputs], (inputs[1], *x.recipe)
    y = ops.run(inputs, result, gradients, saves, flops=flops, by_hand=True)
    assert y.node
    y.node.flops = flops * (1 + bool(x.node))
    y.node.remade = [*dict.fromkeys((x.spec, gradients[0]))]
    return y


def with_lean_adapter(ops: Ops, y: Tensor, x: Tensor, adapter: list[Tensor]) -> Tensor:
    """One product scales the correction and adds it."""
    thin, wide = lean_linear(ops, x, adapter[0]), ops.cast(adapter[1], ops.computed)
    return ops.product(thin, wide, x.spec.rows, "R", wide.spec.rows, y)
