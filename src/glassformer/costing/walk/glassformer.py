"""Our own trainer's step: the graph's nodes, each walked as it describes itself, and the loss."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import NamedTuple

from glassformer.config.workload import AttentionKernel, loss_chunk_rows
from glassformer.costing.job import Job
from glassformer.costing.states import States
from glassformer.costing.walk.adapted import with_our_adapter
from glassformer.costing.walk.allocations import Spec
from glassformer.costing.walk.base import Place, Walk, Weights
from glassformer.costing.walk.lean import lean_linear, with_lean_adapter
from glassformer.costing.walk.ops import BOOL, FP32, INDEX
from glassformer.costing.walk.tape import Tensor
from glassformer.graph.attention import Attending
from glassformer.graph.node import BIAS, INPUT, MEMORY, Node
from glassformer.graph.positions import rope_tables
from glassformer.graph.wiring import (
    Layer,
    Nodes,
    StackName,
    bias_nodes,
    block_nodes,
    entry_nodes,
    exit_nodes,
)
from glassformer.graph.writer import length_of

_PADDING = Tensor(Spec("B·S", "1", BOOL))  # the batch's flags for a source's real tokens


class Context(NamedTuple):
    """What a run of nodes reads besides one another's results."""

    weights: Weights
    rotation: tuple[Tensor, ...] = ()
    mask: Tensor | None = None  # of self-attention


class Shared(NamedTuple):
    """What a stack holds for all of its blocks."""

    memory: Tensor | None
    rotations: list[tuple[Tensor, ...]]  # the last is for the layers with a window
    bias: Tensor | None
    masks: dict[int | None, Tensor | None]  # by window


class GlassformerWalk(Walk):
    """Sources come with a padding mask, as they do in training."""

    context = Context({})

    def __init__(self, job: Job, states: States, adding: bool) -> None:
        super().__init__(job, states, adding)
        # Each router's scores and choices, by its block's stage, until the balancing loss has them.
        self.routed: dict[Hashable, tuple[Tensor, Tensor]] = {}

    @property
    def core(self) -> AttentionKernel:
        return self.job.workload.attention

    def loss(self) -> Tensor:
        memory = self.stack("encoder", None) if self.config.has_encoder else None
        hidden = self.stack(self.config.main_stack, memory)
        del memory
        terms = self.balancing()
        self.enter("loss")
        terms.append(self.chunked_loss(hidden))
        return self.run(terms, terms[-1].spec, ["same"] * len(terms), into=terms[-1])

    def stack(self, name: StackName, memory: Tensor | None) -> Tensor:
        config = self.config
        self.enter(f"{name}.embedding")
        stream = [self.nodes(entry_nodes(config, name, self.core), Context(self.outside))]
        has_two = name == "decoder" and config.window_rope
        rotations = [
            rope_tables(self, name, stream[0].spec.width) for _ in range(2 if has_two else 1)
        ]
        distances = bias_nodes(config, name)
        bias = self.nodes(distances, Context(self.outside)) if distances else None
        shared = Shared(memory, rotations, bias, {})
        x = self.blocks(name, stream, partial(self.block, shared))
        self.enter(f"{name}.norm")
        ending = exit_nodes(config, name)
        return self.nodes(ending, Context(self.outside), x) if ending else x

    def block(self, shared: Shared, x: Tensor, weights: Weights, layer: Layer) -> Tensor:
        if layer.window not in shared.masks:
            shared.masks[layer.window] = self.new_mask(layer, shared.bias)
        mask, memory = shared.masks[layer.window], shared.memory
        context = Context(weights, shared.rotations[-1 if layer.window else 0], mask)
        nodes = block_nodes(layer, self.core)
        block = partial(self.nodes, nodes, context, x, memory)
        return self.checkpoint(block, (x, mask, memory)) if self.job.workload.recompute else block()

    def new_mask(self, layer: Layer, bias: Tensor | None) -> Tensor | None:
        """The plain triangle needs no tensor, unless a window cuts it or it carries a bias."""
        self.module, is_cut = "mask", layer.window and layer.window < self.sizes["T"]
        flags = _PADDING if layer.length == "S" else None
        if layer.stack == "decoder" and (is_cut or bias):
            flags = self.new(Spec("T", "T", BOOL))
        if bias is None:
            return flags
        rows, columns, width = bias.spec
        bias = self.slice(bias, rows, columns)
        if self.sizes[rows] > self.sizes[columns]:  # it lay with its heads innermost
            bias = self.copy(bias)
        if flags is None:
            return bias
        rows = f"B·{rows}" if flags is _PADDING else rows
        return self.run((bias,), Spec(rows, columns, width), None, (flags,))

    def balancing(self) -> list[Tensor]:
        """A term of the loss for each mixture. Their gradients wait for their blocks."""
        terms = {}
        for block in [place for place in self.places if place.stage in self.routed]:
            self.places.append(Place("balancing", stage := ("balancing", block.stage)))
            if stage not in terms:
                self.begin(stage)
                self.module = "balancing"
                terms[stage] = self._imbalance(*self.routed.pop(block.stage))
        return list(terms.values())

    def _imbalance(self, scores: Tensor, chosen: Tensor) -> Tensor:
        counted, visits = self.new(Spec("B·T", "1", FP32)), self.new(Spec("1", "X", FP32))
        if self.config.value_of("experts.scoring") == "sigmoid":
            scores = self.divide(scores, self.shift(self.total(scores, "B·T", "1")))
        overlaps = self.multiply(self.total(self.multiply(scores, counted), "1", "X"), visits)
        term = self.divide(self.total(overlaps, "1", "1"), self.new(Spec("1", "1", FP32)))
        return Tensor(term.spec, None, term.node)

    def nodes(
        self,
        nodes: Nodes,
        context: Context,
        x: Tensor | None = None,
        memory: Tensor | None = None,
    ) -> Tensor:
        """The last one's result. Each of the others is let go as the real model lets it go."""
        values: dict[str, Tensor | None] = {INPUT: x, MEMORY: memory, BIAS: context.mask}
        releases = _releases(nodes)
        outer, self.context = self.context, context
        try:
            for node in nodes:
                self.module, own = node.name, context.weights.get(node.name, ())
                values[node.name] = self.walker(node)(*map(values.get, node.inputs.values()), *own)
                for name in releases.get(node, ()):
                    del values[name]
        finally:
            self.context = outer
        result = values[nodes[-1].name]
        assert result
        return result

    def walker(self, node: Node) -> Callable[..., Tensor]:
        return partial(node.walk, self)

    def expert(self, path: str, network: Nodes, x: Tensor) -> Tensor:
        """One expert's network, with weights of its own."""
        weights: Weights = {}
        for node in network:
            like = self.context.weights.get(path + node.name.removeprefix("expert"), ())
            weights[node.name] = [self.weight(x.spec, bool(x.node)) for x in like]
        return self.nodes(network, Context(weights), x)

    def by_position(self, stack: str, columns: str, width: int) -> Tensor:
        """A row for each position. Padding gives each source positions of its own."""
        return self.new(
            Spec("B·S" if length_of(self.config, stack) == "S" else "T", columns, width)
        )

    def positions(self, stack: str) -> Tensor:
        return self.by_position(stack, "1", INDEX)

    def mask(self, node: Attending) -> Tensor | None:
        return _PADDING if node.part == "cross" else self.context.mask

    def penalty(self, mask: Tensor | None) -> Tensor:
        """The mask as numbers to add to the scores."""
        if mask and mask.spec.width != BOOL:
            sees_any = self.new(Spec(mask.spec.rows, "1", BOOL))
            return self.cast(self.run((mask,), mask.spec, None, (sees_any,)), self.computed)
        return self.new((mask.spec if mask else Spec("T", "T", 0)).wide(self.computed))

    def row_flags(self, mask: Tensor) -> Tensor:
        """Whether each query sees any key."""
        return self.new(Spec("B" if mask is _PADDING else mask.spec.rows, "1", self.computed))

    def layer(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """A linear layer of the model's, which may be quantized and have an adapter."""
        y = lean_linear(self, x, weight, bias)
        if not (adapter := self.context.weights.get(f"{self.module}.lora")):
            return y
        if self.config.is_lean:
            return with_lean_adapter(self, y, x, adapter)
        return with_our_adapter(self, y, x, adapter, self.job.workload.lora_scale)

    def dropout_by_dice(self, x: Tensor, p: float) -> Tensor:
        if self.cuda:
            return self.dropout(x, p)
        draws = self.new(x.spec.wide(2))  # sixteen random bits a value
        dropped = self.dropout(x, p)
        del draws
        return dropped

    def rms_norm(self, x: Tensor, gain: Tensor, has_recipe: bool) -> Tensor:
        inputs, gradients, source = (x, gain), (x.spec, gain.spec), x
        if self.cuda:
            scale = Spec(x.spec.rows, "1", FP32)
            output = self.run(inputs, x.spec, gradients, inputs, statistics=(scale,))
        else:  # the hand-written gradient keeps x at unit length, in place of x
            scale, source = x.spec._replace(columns="1"), self.new(x.spec)
            saves, scratch = (gain, source), (x.spec, scale)
            output = self.run(
                inputs, x.spec, gradients, saves, statistics=(scale,), scratch=scratch
            )
        output.interleaved, output.recipe = x.interleaved, (source, gain) if has_recipe else ()
        return output

    def chunked_loss(self, hidden: Tensor) -> Tensor:
        """Its gradients are made in the forward pass, and one chunk's logits stand for them all."""
        head = self.use(self.outside, "head")
        bias = [self.cast(tensor, self.computed) for tensor in head[1:]]
        inputs = [self.cast(hidden, self.computed), self.cast(head[0], self.computed), *bias]
        gradients = [self.new(x.spec, "gradients") if x.node else None for x in inputs]
        n_rows = loss_chunk_rows(self.config.vocab_size, self.job.workload.device == "cpu")
        chunk = Spec("B·T" if self.sizes["B·T"] <= n_rows else str(n_rows), "V", self.computed)
        logits = [self.new(chunk) for _ in range(2 if self.config.logit_cap else 1)]
        errors = self.errors_of(logits[-1])
        self.new(Spec(chunk.rows, "7", FP32))  # each row's label, and a few sums
        del logits
        if bias and bias[0].node:
            self.sum_rows(errors.spec)
        del errors
        n_products = 1 + bool(inputs[0].node) + bool(inputs[1].node)
        flops = n_products * self.sizes["2·B·T·De·V"]
        return self.run(inputs, Spec("1", "1", FP32), gradients, flops=flops)

    def errors_of(self, logits: Tensor) -> Tensor:
        return self.new(logits.spec)


@lru_cache(maxsize=64)
def _releases(nodes: Nodes) -> dict[Node, list[str]]:
    """The values that each node is the last to read or to hold."""
    last = {name: node for node in nodes for name in (*node.inputs.values(), *node.holds)}
    return {node: [name for name in last if last[name] is node] for node in nodes}
