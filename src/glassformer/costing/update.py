"""The optimizer's step. It begins with every gradient alive, and ends with none."""

from collections import Counter, defaultdict
from functools import lru_cache

from glassformer.config.quantized import PIECE
from glassformer.config.workload import MUON_ROUNDS, muon_stack_size
from glassformer.costing.states import Events, States, Weight
from glassformer.costing.walk.allocations import Spec, Stage
from glassformer.costing.walk.ops import BF16, FP32

_DEEPSPEED_GROUP = 10**9  # values: its default sub_group_size, in stage 3


@lru_cache(maxsize=32)
def update_of(states: States) -> Stage:
    if states.job.stack == "glassformer":
        return _OwnUpdate(states).run()
    return _deepspeed_update(states) if states.job.is_deepspeed else _torch_update(states)


def _torch_update(states: States) -> Stage:
    stage, job = Stage(), states.job
    scratch = {w: states.allocation("temporaries", w.spec) for w in states.counts if w.trained}
    if job.workload.optimizer == "adamw" and job.adam == "foreach":  # √v of every tensor at once
        _briefly(stage, [(scratch[weight], states.counts[weight]) for weight in scratch])
    elif job.workload.optimizer == "adamw" and job.adam == "for-loop":
        trained = [weight for weight in states.weights if weight.trained]
        for before, weight in dict.fromkeys(zip([None, *trained], trained, strict=False)):
            # √v and its quotient, while a variable still holds the last tensor's quotient.
            _briefly(stage, [(scratch[weight], 2), *([(scratch[before], 1)] if before else [])])
    for weight in scratch:
        _briefly(stage, _scratch_of_8_bits(states, weight))
    _free(stage, states.gradients)
    return stage


def _deepspeed_update(states: States) -> Stage:
    """Its optimizer sees a device's share as one vector, with a gradient in fp32."""
    stage, job = Stage(), states.job
    n_values = -(-states.n_trained // job.gpus)
    if job.zero_stage == 3:
        n_values = min(n_values, _DEEPSPEED_GROUP)
    vector = states.vector("temporaries", n_values, FP32)
    stage.note(vector, 1)
    _free(stage, states.gradients)
    if job.workload.optimizer == "adamw":
        _briefly(stage, [(vector, {"fused": 0, "foreach": 1, "for-loop": 2}[job.adam])])
    stage.note(vector, -1)
    return stage


class _OwnUpdate:
    """Each gradient in turn is widened if need be, used and freed. Muon takes a stack at a time."""

    def __init__(self, states: States) -> None:
        self.states, self.stage = states, Stage()
        self.trained = [x for x in zip(states.weights, states.units, strict=True) if x[0].trained]
        self.gradients = {w: states.gradient(w.spec) for w in states.counts}
        self.scratch = {w: _scratch_of_8_bits(states, w) for w in states.counts}
        self.widened = {
            w: states.allocation("temporaries", w.spec.wide(FP32), sharded_from=1)
            for w in states.counts
        }
        # Under FSDP a unit's gradients are parts of one buffer, which goes with the last of them.
        self.n_unused: Counter[int] = Counter()
        self.used: dict[int, Events] = defaultdict(list)
        for weight, unit in self.trained:
            self.n_unused[unit] += weight.copies

    def run(self) -> Stage:
        by_shape: dict[tuple[int, ...], list[tuple[Weight, int]]] = defaultdict(list)
        in_8_bits = set(filter(self.states.is_in_8_bits, self.states.counts))  # these come last
        for weight, unit in sorted(self.trained, key=lambda pair: pair[0] in in_8_bits):
            if weight.by_muon:
                shape = tuple(sorted(self.states.sizes[axis] for axis in weight.spec[:2]))
                by_shape[shape].append((weight, unit))
            else:
                self._use(weight, unit, weight.copies)
        for (short, long), matrices in by_shape.items():
            self._orthogonalize(short, long, matrices)
        return self.stage

    def _use(self, weight: Weight, unit: int, count: int) -> None:
        """Memory falls from one copy to the next, so only the first one's scratch matters."""
        stage, job = self.stage, self.states.job
        gradient, widened = self.gradients[weight], self.widened[weight]
        is_read_narrow = job.workload.runs_kernels and job.workload.optimizer != "sgd"
        if weight.spec.width == BF16 and not is_read_narrow:
            _briefly(stage, [(widened, 1)])
        if scratch := self.scratch[weight]:  # by then only the wide gradient is left
            stage.note(gradient, -1)
            _briefly(stage, [(widened, 1), *scratch])
            count -= 1
        if not job.is_fsdp:
            stage.note(gradient, -count)
            return
        if weight.by_muon:  # which needs the whole matrix
            _briefly(stage, [(widened, job.gpus)])
        self.used[unit].append((gradient, count))
        self.n_unused[unit] -= count
        if not self.n_unused[unit]:
            _free(stage, self.used[unit])

    def _orthogonalize(self, short: int, long: int, matrices: list[tuple[Weight, int]]) -> None:
        """Muon's matrices of one shape. The first stack of them meets the most gradients."""
        states, stage, job = self.states, self.stage, self.states.job
        count = sum(weight.copies for weight, _ in matrices)
        stage.flops += count * MUON_ROUNDS * 2 * short**2 * (2 * long + short)
        is_narrow = job.workload.device == "cuda" and job.has_bf16
        width = BF16 if is_narrow else states.weights[0].spec.width
        room, later = min(count, muon_stack_size(short * long)), []
        stack = states.allocation("temporaries", Spec(f"{room}·{short}", str(long), width))
        square = states.allocation("temporaries", stack.spec._replace(columns=str(short)))
        stage.note(stack, 1)
        for weight, unit in matrices:
            if n_stacked := min(room, weight.copies):
                self._use(weight, unit, n_stacked)
            if n_stacked < weight.copies:
                later.append((weight, unit, weight.copies - n_stacked))
            room -= n_stacked
        _briefly(stage, [(stack, 2), (square, 2)])  # one round of Newton-Schulz
        stage.note(stack, -1)
        for each in later:
            self._use(*each)


def _scratch_of_8_bits(states: States, weight: Weight) -> Events:
    """CUDA's kernel needs none. A CPU's widens both moments, and makes three more tensors."""
    if states.job.workload.device == "cuda" or not states.is_in_8_bits(weight):
        return []
    if states.job.stack == "glassformer":
        return [(states.vector("temporaries", min(states.n_values(weight), PIECE), FP32), 5)]
    wide = states.allocation("temporaries", weight.spec.wide(FP32))
    return [(wide, 5 + (weight.spec.width == BF16))]


def _briefly(stage: Stage, tensors: Events) -> None:
    for allocation, count in tensors:
        stage.note(allocation, count)
    _free(stage, tensors)


def _free(stage: Stage, tensors: Events) -> None:
    for allocation, count in tensors:
        stage.note(allocation, -count)
