"""Our own trainer's step in bf16 on a CPU, where kernels stand in for some of the nodes."""

from collections.abc import Callable

from glassformer.config.workload import AttentionKernel
from glassformer.costing.walk.allocations import Spec
from glassformer.costing.walk.glassformer import GlassformerWalk
from glassformer.costing.walk.tape import Tensor
from glassformer.graph.attention import Heads
from glassformer.graph.node import Node
from glassformer.graph.positions import has_faster_equal


class KernelWalk(GlassformerWalk):
    @property
    def attends_by_kernel(self) -> bool:
        config = self.config
        is_plain = not (
            config.needs_explicit_attention or config.relative_bias or config.attention_dropout
        )
        return is_plain and self.job.workload.attention == "explicit"

    @property
    def core(self) -> AttentionKernel:
        """Like PyTorch's fused one, ours is a single node."""
        return "fused" if self.attends_by_kernel else super().core

    def walker(self, node: Node) -> Callable[..., Tensor]:
        config = self.config
        if config.activation == "swiglu" and not config.gate_clamp:
            if node.topic == "gate_activation":
                return lambda x: x  # the product's kernel makes it on the way
            if node.topic == "gated":
                return self.swiglu
        rotates = self.attends_by_kernel and has_faster_equal(config) and not config.latent
        if rotates and node.topic == "rotate":
            return self.rotate
        return super().walker(node)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        y = self.run((gate, up), gate.spec, None, (gate, up), by_hand=True)
        y.recipe = (gate, up) if self.config.is_lean else ()
        return y

    def rotate(self, x: Tensor) -> Tensor:
        y = self.run((x,), x.spec, None, self.context.rotation, by_hand=True)
        y.interleaved = x.interleaved and self.sizes["B"] == 1
        return y

    def rms_norm(self, x: Tensor, gain: Tensor, has_recipe: bool) -> Tensor:
        y = self.run((x, gain), x.spec, (x.spec, gain.spec), (x, gain), by_hand=True)
        y.interleaved, y.recipe = x.interleaved, (x, gain) if has_recipe else ()
        return y

    def dropout_by_dice(self, x: Tensor, p: float) -> Tensor:
        return self.run((x,), x.spec)

    def fused_attention(
        self, q: Tensor, k: Tensor, v: Tensor, heads: Heads, mask: Tensor | None, dropout: float
    ) -> Tensor:
        if not self.attends_by_kernel:
            return super().fused_attention(q, k, v, heads, mask, dropout)
        q, k, v = inputs = [self.copy(x) if x.interleaved else x for x in (q, k, v)]
        cells = 2 * self.sizes[heads.query_rows] * self.sizes[heads.keys]
        scores, mixing = cells * self.sizes[q.spec.columns], cells * self.sizes[v.spec.columns]
        weights = Spec(heads.query_rows, heads.keys, q.spec.width)
        mixed, n_scoring = q.spec._replace(columns=v.spec.columns), bool(q.node) + bool(k.node)
        output = self.run(
            inputs,
            mixed,
            [x.spec for x in inputs],
            inputs,
            statistics=(weights,),
            scratch=(weights,) if n_scoring else (),
            flops=scores + mixing,
        )
        if output.node:
            output.node.flops = n_scoring * scores + (bool(n_scoring) + bool(v.node)) * mixing
        return output

    def errors_of(self, logits: Tensor) -> Tensor:
        return logits
