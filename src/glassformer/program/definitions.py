"""All the uses of a class or function -> its one definition.

Whatever differs between the uses becomes a parameter: a number is passed in, and a line that only
some have goes under an `if`. A caller's lines then differ in what they pass, and so on up to the
loop over the layers.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import count, takewhile
from typing import NamedTuple

from glassformer.program.parts import Line, Part

_OFF = ("None", "False")

Column = dict[Part, Line]  # one line, in each use that has it
Values = dict[Part, str]  # one parameter, in each use that needs it


class Row(NamedTuple):
    """A finished line."""

    code: str = ""
    shape: str = ""
    remark: str = ""
    group: str = ""

    def indented(self) -> "Row":
        return self._replace(code=f"    {self.code}" if self.code else "")


def define(whole: Part) -> list[list[Row]]:
    """The definition of all that `whole` needs, each before its callers, and then its own."""
    uses: dict[str, list[Part]] = defaultdict(list)
    for part in _parts_of(whole):
        uses[part.name].append(part)
    done: dict[str, _Definition] = {}

    def finish(name: str) -> None:
        if name not in done:
            for callee in dict.fromkeys(x.name for use in uses[name] for x in _callees(use)):
                finish(callee)
            done[name] = _Definition(uses[name], done)

    finish(whole.name)
    return [definition.rows for definition in done.values()]


def _callees(part: Part) -> list[Part]:
    return [callee for line in (*part.init, *part.forward) for callee in line.calls]


def _parts_of(part: Part) -> Iterator[Part]:
    yield part
    for callee in _callees(part):
        yield from _parts_of(callee)


class _Definition:
    def __init__(self, uses: Sequence[Part], others: dict[str, "_Definition"]) -> None:
        self.uses, self.others, name = uses, others, uses[0].name
        self.parameters: dict[str, Values] = {}
        self.kept: dict[str, None] = {}  # the parameters that `forward` reads
        self.inputs = _in_order([x for use in uses for x in use.arguments])
        init = self._body(_aligned({use: use.init for use in uses}), "")
        is_class = name[0].isupper()
        owner = "self." if is_class else ""
        forward = self._body(_aligned({use: use.forward for use in uses}), owner)
        forward = _returning(forward, uses[0].result)
        needed = list(takewhile(lambda x: all(x in use.arguments for use in uses), self.inputs))
        inputs = [x if x in needed else f"{x}=None" for x in self.inputs]
        settings = [f"{x}={off}" if off else x for x, off in self.defaults().items()]
        about = Row(remark=f"parts.{name}")
        if not is_class:
            self.rows = _suite(f"def {name}({', '.join(inputs + settings)}):", [about, *forward])
            return
        kept = [Row(f"self.{name} = {name}", group="kept") for name in self.kept]
        init = [Row("super().__init__()"), *kept, *init]
        methods = [
            *_suite(f"def __init__({', '.join(['self', *settings])}):", init),
            Row(),
            *_suite(f"def forward({', '.join(['self', *inputs])}):", forward),
        ]
        self.rows = _suite(f"class {name}(nn.Module):", [about, Row(), *methods])

    def defaults(self) -> dict[str, str]:
        """By parameter, and empty for those that every caller gives. Those come first."""
        found = {}
        for name, values in self.parameters.items():
            given = {values.get(use, "None") for use in self.uses}
            found[name] = "False" if "False" in given else "None" if "None" in given else ""
        return dict(sorted(found.items(), key=lambda item: bool(item[1])))

    def settings_of(self, use: Part) -> dict[str, str]:
        return {name: self.parameters[name].get(use, off) for name, off in self.defaults().items()}

    def _body(self, columns: Sequence[Column], owner: str) -> list[Row]:
        rows: list[Row] = []
        before, has_else = set(self.uses), True
        for column in columns:
            own = self._rows(column, owner)
            if len(column) < len(self.uses):
                if column.keys() == set(self.uses) - before and not has_else:
                    rows.append(Row("else:"))
                    has_else = True
                elif column.keys() != before:
                    rows.append(Row(f"if {self._condition(column, owner)}:"))
                    has_else = False
                own = [row.indented() for row in own]
            rows, before = rows + own, set(column)
        return rows

    def _condition(self, column: Column, owner: str) -> str:
        line = next(iter(column.values()))
        if line.when in self.inputs:
            is_given = line.when in next(iter(column)).arguments
            return f"{line.when} is not None" if is_given else f"{line.when} is None"
        if line.when in line.slots:  # a window is its own switch
            values = {use: each.slots[line.when] for use, each in column.items()}
            return self._parameter(line.when, dict.fromkeys(self.uses, "None") | values, owner)
        return self._parameter(line.when, {use: str(use in column) for use in self.uses}, owner)

    def _rows(self, column: Column, owner: str) -> list[Row]:
        *_, (last, line) = column.items()  # cross-attention is last, and its shapes tell most
        if "Block(" in line.text:
            return self._loop(line)

        def settled(name: str, values: Values) -> str:
            is_switch = name == line.when and len(column) < len(self.uses)
            is_known = values.items() <= self.parameters.get(name, {}).items()
            if len({*values.values()}) == 1 and not (is_switch or is_known):
                return next(iter(values.values()))
            return self._parameter(name, values, owner)

        slots = {x: settled(x, {use: y.slots[x] for use, y in column.items()}) for x in line.slots}
        if line.calls:
            callee = self.others[line.calls[0].name]
            given = {use: callee.settings_of(each.calls[0]) for use, each in column.items()}
            settings = {
                name: settled(name, {use: given[use][name] for use in column})
                for name in callee.defaults()
            }
            slots["arguments"] = callee.arguments(settings)
        code = line.text.format_map(slots).replace(", )", ")")
        width = self.parameters.get("width", {}).get(last, "width").replace(" * ", "·")
        return [Row(code, line.shape.replace(f" {width})", " width)"), line.remark, line.group)]

    def arguments(self, settings: dict[str, str]) -> str:
        """A first setting that has a name of its own needs no keyword."""
        given = [f"{name}={value}" for name, value in settings.items() if value not in _OFF]
        name, off = next(iter(self.defaults().items()), ("", ""))
        if given and not off and settings[name][0].isalpha():
            given[0] = settings[name]
        return ", ".join(given)

    def _loop(self, line: Line) -> list[Row]:
        """The line that makes a stack's blocks, which becomes a loop if they differ."""
        block = self.others[line.calls[0].name]
        layers = [block.settings_of(each) for each in line.calls]
        settings = {name: _by_layer([each[name] for each in layers]) for name in layers[0]}
        varying = {name: value for name, value in settings.items() if "layer" in value}
        arguments = block.arguments(settings | {name: name for name in varying})
        if not varying:
            return [Row(line.text.format(arguments=arguments))]
        blocks, depth = line.text.split()[0], line.text.split()[-1].removesuffix(")")
        body = [Row(f"{name} = {value}") for name, value in varying.items()]
        body.append(Row(f"{blocks}.append(Block({arguments}))"))
        return [Row(f"{blocks} = nn.ModuleList()"), *_suite(f"for layer in {depth}:", body)]

    def _parameter(self, name: str, values: Values, owner: str) -> str:
        """One of this name serves, unless it has another value in some use."""
        for each in (f"{name}_{n}" if n > 1 else name for n in count(1)):
            known = self.parameters.setdefault(each, {})
            if all(known.get(use, value) == value for use, value in values.items()):
                break
        known |= values
        if owner:
            self.kept[each] = None
        return owner + each


def _in_order(arguments: Sequence[str]) -> list[str]:
    """The bias P comes last, since it goes by name."""
    return sorted(dict.fromkeys(arguments), key="P".__eq__)


def _aligned(lines: dict[Part, list[Line]]) -> list[Column]:
    """Every use's lines in their order, with those that read the same side by side."""
    columns: list[Column] = []
    for use, own in lines.items():
        texts = [next(iter(column.values())).text for column in columns]
        matcher = SequenceMatcher(None, texts, [line.text for line in own], autojunk=False)
        for kind, start, end, first, last in reversed(matcher.get_opcodes()):
            if kind == "equal":
                for column, line in zip(columns[start:end], own[first:last], strict=True):
                    column[use] = line
            else:
                columns[end:end] = [{use: line} for line in own[first:last]]
    return columns


def _suite(head: str, body: Sequence[Row]) -> list[Row]:
    return [Row(head), *(row.indented() for row in body)]


def _returning(rows: list[Row], result: str) -> list[Row]:
    *earlier, last = rows
    if last.code.startswith(f"{result} = "):
        return [*earlier, last._replace(code=last.code.replace(f"{result} = ", "return ", 1))]
    return [*rows, Row(f"return {result}")]


def _by_layer(values: Sequence[str]) -> str:
    """An expression in `layer` that has these values."""
    kinds = sorted(dict.fromkeys(values), key=_OFF.__contains__)
    if len(kinds) > 2 and values[-1][0].isdigit():
        first = float(f"{float(values[-1]) * len(values):.15g}")
        known = [(n, float(x)) for n, x in enumerate(values, 1) if x not in _OFF]
        if all(math.isclose(x, first / n, rel_tol=1e-14) for n, x in known):
            return f"{first!r} / (layer + 1)"
    tests = [_among([i for i, x in enumerate(values) if x == kind], len(values)) for kind in kinds]
    if kinds[0] == "True" and len(kinds) > 1:
        return tests[0]
    choices = (f"{kind} if {test} else " for kind, test in zip(kinds[:-1], tests, strict=False))
    return "".join(choices) + kinds[-1]


def _among(layers: list[int], depth: int) -> str:
    """The plainest test for these layers, which are some but not all."""
    others = sorted({*range(depth)} - {*layers})
    if layers == [*range(len(layers))]:
        return f"layer < {len(layers)}" if layers[-1] else "layer == 0"
    if others == [*range(len(others))]:
        return f"layer >= {len(others)}"
    for chosen, sign in (layers, "=="), (others, "!="):
        if len(chosen) == 1:
            return f"layer {sign} {chosen[0]}"
        step = chosen[1] - chosen[0]
        if chosen == [*range(chosen[0] % step, depth, step)]:
            return f"layer % {step} {sign} {chosen[0]}"
    return (
        f"layer in {tuple(layers)}"
        if len(layers) <= len(others)
        else f"layer not in {tuple(others)}"
    )
