// The backward pass, one step at a time, and its check.

const tokenName = (id) => data.names[id] ?? data.labels.names[data.labels.ids.indexOf(id)];
const backOf = (step) => data.backward.steps[step.name];

/** A step's title, with its place if that is not the current step's. */
function titleFrom(step) {
  const [current, { title }] = [currentStep(), told(step)];
  const place = placeName(step.stack, step.layer ?? step.part);
  const isNear = step.stack === current.stack && step.layer === current.layer;
  return isNear ? title : place.endsWith(title) ? place : `${place} · ${title}`;
}

// Operands. One that a step hands on also has a `key`, by which the reader chooses it.

/** `value` has the shape of the step's own. */
function gradientOperand(step, value, title, source) {
  const detail = [source, hasHeads(step) && headName(step)].filter(Boolean).join(" · ");
  const operand = stepOperand({ ...step, value }, title, detail);
  if (step.axes.at(-1) !== "Nv") return operand;
  const map = { ...operand.map, columnLabels: data.backward.columns.map(tokenName) };
  return { ...operand, source: `${detail} · ${say("back_labels_first")}`, map };
}

function arriving(step) {
  const { symbol } = backOf(step);
  return gradientOperand(step, backOf(step).gradient, gradientName(symbol), say("back_arrives"));
}

const gradientName = (symbol) => (symbol.includes(" ") ? `d(${symbol})` : `d${symbol}`);

function shareOperand(reader, source, title, detail) {
  const share = backOf(reader).shares[source.name];
  const value = typeof share === "boolean" ? backOf(source).gradient : share;
  const whose = share === false ? say("back_total", { step: titleFrom(source) }) : detail;
  return { ...gradientOperand(source, value, title, whose), isApart: share !== false };
}

function weightGradientOperand(step, symbol, weight) {
  const map = matrixOf(weight);
  const title = symbol in step.weights ? gradientName(symbol) : symbol;
  const source = say(weight.nUses > 1 ? "back_of_shared" : "back_of_weight", { name: weight.name, n: weight.nUses });
  // A source may have a vocabulary of its own, so a table's rows are named from the text.
  const names = weight.positions?.map((t) => data.tokens[step.axes[1]][t]) ?? weight.tokens?.map(tokenName);
  const isVector = weight.whole[0] === 1 && !weight.positions;
  const axes = names ? [axisName("Nv"), axisName("D")] : step.operation === "linear" && [say("outputs"), say("inputs")];
  const labels = isVector ? { rowLabels: [title.replace(/_\w+/, "")], columnLabels: names } : { rowLabels: names, axes };
  const labelled = { ...map, ...labels };
  return { key: symbol, title, source, map: labelled, whole: weight.whole, weight, isApart: true };
}

function handedOn(step) {
  const { shares, weights } = backOf(step);
  const symbols = new Map(Object.entries(step.inputs).map(([symbol, name]) => [name, symbol]));
  const order = [...new Set([...symbols.keys(), ...Object.keys(shares)])].filter((name) => name in shares);
  const toInputs = order.map((name) => {
    const [source, key] = [stepsByName.get(name), symbols.get(name) ?? name];
    const title = symbols.has(name) ? gradientName(key) : name;
    return { key, ...shareOperand(step, source, title, say("back_hands", { step: titleFrom(source) })) };
  });
  return [...toInputs, ...Object.entries(weights).map((pair) => weightGradientOperand(step, ...pair))];
}

/** Gradients are small, so their cells count in a power of ten. */
function unitOf(numbers) {
  const largest = numbers.map(Math.abs).filter(Number.isFinite).reduce((a, b) => Math.max(a, b), 0);
  const power = Math.floor(Math.log10(largest || 1));
  const raised = String(power).replace(/./g, (digit) => "⁰¹²³⁴⁵⁶⁷⁸⁹"[digit] ?? "⁻");
  return { largest, size: 10 ** power, name: power !== 0 && `10${raised}` };
}

const inUnits = (map, unitAt) => ({
  ...map,
  at: (row, column) => map.at(row, column) / unitAt(row).size,
  tip: (row, column) => precise(map.at(row, column)),
});

function gradientFigure(operand, extras) {
  const unit = unitOf(cellsOf(operand.map).map((cell) => operand.map.at(...cell)));
  const source = [operand.source, unit.name && say("back_unit", { unit: unit.name })].filter(Boolean).join(" · ");
  // Often a few cells hold all of a gradient, so the scale always reaches the largest.
  const map = { ...inUnits(operand.map, () => unit), leastLimit: unit.largest / unit.size };
  return operandFigure({ ...operand, source, map }, extras);
}

// The chosen number

function largestCell(map) {
  const size = (cell) => Math.abs(map.at(...cell));
  return cellsOf(map).reduce((best, cell) => (size(cell) > size(best) ? cell : best));
}

function chosenIn(operands) {
  const operand = operands.find(({ key }) => key === state.own.of) ?? operands[0];
  const { cell } = state.own;
  const fits = cell && cell[0] < operand.map.rows && cell[1] < operand.map.columns;
  return [operand, fits ? cell : largestCell(operand.map)];
}

const cellName = ({ rowLabels, columnLabels, rows }, [row, column]) =>
  `[${[...(rows > 1 ? [rowLabels?.[row] ?? row] : []), columnLabels?.[column] ?? column].join(", ")}]`;

function outgoingFigures(step) {
  const operands = handedOn(step);
  if (operands.length === 0) return null;
  const [chosen, cell] = chosenIn(operands);
  const isTextbook = !step.origin && data.backward.verdicts[step.name] === "passed";
  const workingOf = (operand, at) => isTextbook && operand.isApart && backwardWorking(step, arriving(step), operand, at);
  const figures = operands.map((operand) => {
    const pick = (...cell) => workOut({ of: operand.key, cell });
    const mark = operand === chosen && cellMark(cell);
    return gradientFigure(operand, { ...SMALL, ...(workingOf(operand, [0, 0]) && { mark, pick }) });
  });
  const working = workingOf(chosen, cell);
  const detail = `${chosen.title}${cellName(chosen.map, cell)}`;
  const { nWeights, weights } = backOf(step);
  const shown = Object.keys(weights).length;
  return [
    box("columns", figures),
    shown < nWeights && muted(say("back_more_weights", { shown, whole: nWeights })),
    working && workingCard(say("product"), detail, working, hint(say("back_hint"))),
  ];
}

function workingCard(title, detail, { strips, lines }, ...below) {
  if (strips) {
    const units = range(strips.rows).map((row) => unitOf(range(strips.columns).map((k) => strips.at(row, k))));
    const rowLabels = strips.rowLabels.map((label, row) => (units[row].name ? `${label} / ${units[row].name}` : label));
    const map = { ...inUnits(strips, (row) => units[row]), rowLabels };
    return figure(title, detail.replace(/_\w+/, ""), heatmap(map), lines, below);
  }
  return box("card", box("row", element("b", {}, title), muted(typeset(detail))), lines, below);
}

/** A value that several steps read: their shares, and one number of the sum. */
function sharesFigures(step) {
  const readers = backOf(step).readers.map((name) => stepsByName.get(name)).toReversed();
  if (readers.length < 2 || readers.some((reader) => backOf(reader).shares[step.name] === false)) return null;
  const whole = arriving(step);
  const shares = readers.map((reader) => shareOperand(reader, step, whole.title, say("back_share_of", { step: titleFrom(reader) })));
  const cell = largestCell(whole.map);
  const terms = shares.map(({ map }, index) => [index > 0 && " + ", notedTerm(signed(map.at(...cell)), titleFrom(readers[index]))]);
  const adds = data.backward.verdicts[step.name] !== "failed";
  return [
    element("h3", {}, say("back_shares")),
    box("columns", shares.slice(0, 6).map((share) => gradientFigure(share, { ...SMALL, mark: cellMark(cell) }))),
    adds && element("p", { class: "sum" }, typeset(`${whole.title}${cellName(whole.map, cell)} = `), terms, " = ",
      element("strong", {}, precise(whole.map.at(...cell)))),
  ];
}

// The views

function backwardVerdict(name) {
  const [verdict, gap] = [data.backward.verdicts[name], data.backward.differences[name]];
  if (!verdict) return null;
  const text = verdict === "passed" ? say("back_agrees", { gap }) : story().passages[`backward verdict ${name}`];
  return marked("p", verdict, text);
}

function statements(step) {
  return backOf(step).rules.map((index) => {
    const [forward, backward, code] = data.backward.rules[index];
    const reminder = muted([say("back_forward"), say("colon"), typeset(forward.replaceAll("\n", ";  "))]);
    return [reminder, formulaAndCode(backward, code)];
  });
}

function backwardView() {
  const step = currentStep();
  const isFirst = step.name === data.backward.order[0];
  const goForward = () => goTo("forward", { step: step.name, head: state.own.head, cell: null });
  return walkFrame(told(step).title,
    isFirst && box("card welcome", story().passages.backward),
    element("p", { class: "prose" }, typeset(story().passages[`backward ${step.name}`])),
    statements(step),
    box("row", backwardVerdict(step.name),
      box("chips", element("button", { id: "to-forward", onclick: goForward }, say("back_see_forward")))),
    !isFirst && gradientFigure(arriving(step), SMALL),
    outgoingFigures(step),
    sharesFigures(step));
}

function backwardCheckView() {
  const { verdict, verdicts, differences, steps } = data.backward;
  const link = (name) => {
    const onclick = () => goTo("backward", { step: name, cell: null });
    return element(name in steps ? "button" : "span", name in steps ? { onclick } : {}, element("code", {}, name));
  };
  const notable = Object.keys(verdicts).filter((name) => verdicts[name] !== "passed");
  const gaps = Object.entries(differences);
  return box("stack",
    marked("h2", verdict, say(`backward_${verdict}`)),
    prose("backward_check"),
    notable.length > 0 && box("card", notable.map((name) => box("verdict", link(name), backwardVerdict(name)))),
    gaps.length > 0 && figure(say("back_differences"), "", differenceBars(gaps, (name) => verdicts[name])));
}

addView({
  name: "backward",
  chapter: "backward",
  steps: () => data.backward.order.map((name) => stepsByName.get(name)),
  fields: { of: () => anyText(), cell: () => cellIn(Infinity, Infinity) },
  draw: backwardView,
});

addView({
  name: "backward_check",
  chapter: "backward",
  needs: "backward",
  isShown: () => data.backward !== null,
  draw: backwardCheckView,
});
