// One number of a gradient, worked out from the numbers that made it.
//
// A working is { lines }, and for a sum of products also has `strips`. Each is made from
//   step      the forward step
//   dY        the operand of the gradient that arrives at it
//   out       the operand of a gradient that it hands on, whose `key` is a symbol of its formula
//   row, column, value   the chosen number of that

const inputAt = (step, symbol) => inputOperand(symbol, step.inputs[symbol]).map;
const otherUses = (out) => out.weight?.nUses > 1 && say("back_other_uses");
const otherHeads = (step, symbol) =>
  stepsByName.get(step.inputs[symbol]).groupSize > 1 && say("back_other_heads");

/** A variable of the step's backward code, for the chosen head. */
const factorOf = (step, name) => matrixOf(data.backward.steps[step.name].factors[name],
  hasHeads(step) ? ownHead(step, headsAt(step).chosen) : 0);

const remark = (key, value) => ({ lines: answerLine(muted(say(key)), value) });

/** `template` has a ? for each of the [number, name] pairs. */
function filledIn(value, template, ...pairs) {
  const term = ([number, name]) => notedTerm(signed(number), name);
  return { lines: answerLine(template.split("?").map((text, k) => [text, pairs[k] && term(pairs[k])]), value) };
}

/** One row of dY, times `other`. */
const alongRow = ({ dY, value, row }, other, more) => productWorking(value,
  [[dY.title, (k) => dY.map.at(row, k)], other], { along: dY.map, length: dY.whole[1], ...more });

/** One column of dY, times `other`: a sum over the positions. */
function downColumn({ dY, value }, column, other, more) {
  const along = { ...transposed(dY.map), axes: dY.map.axes.toReversed() };
  const own = [dY.title, (k) => dY.map.at(k, column)];
  return productWorking(value, [own, other], { along, length: dY.whole[0], ...more });
}

function sumOfColumn({ dY: { map, whole }, value, column }, rest, rows = range(map.rows)) {
  const pairs = rows.map((row) => [map.at(row, column), map.rowLabels[row]]);
  const others = [map.rows < whole[0] && say("back_other_positions"), rest].filter(Boolean);
  if (others.length) pairs.push([value - total(pairs.map(([number]) => number)), others.join(" + ")]);
  return filledIn(value, pairs.map(() => "?").join(" + "), ...pairs);
}

/** The step has passed its check, so the slope is what turns the one gradient into the other. */
function bySlope({ dY, value, row, column }) {
  const given = [dY.map.at(row, column), dY.title];
  return given[0] === 0
    ? filledIn(value, `? × ${say("back_slope")}`, given)
    : filledIn(value, "? × ?", given, [value / given[0], say("back_slope")]);
}

const asItIs = ({ value }) => remark("back_copied", value);

function throughLinear(at) {
  const { step, out, row, column } = at;
  const [[X], [W, bias]] = [Object.keys(step.inputs), Object.keys(step.weights)];
  if (out.key === bias) return sumOfColumn(at, otherUses(out));
  if (out.key === W) {
    const input = inputAt(step, X);
    return downColumn(at, row, [X, (t) => input.at(t, column)], { rest: otherUses(out) });
  }
  const matrix = matrixOf(step.topic === "logits" ? data.backward.headRows : data.weights[step.weights[W]]);
  return alongRow(at, [W, (k) => matrix.at(k, column)]);
}

function throughScores(at) {
  const { step, out, row, column } = at;
  const [Q, K, divisor] = [inputAt(step, "Q"), inputAt(step, "K"), divisorOf(step, out.whole[1])];
  return out.key === "Q"
    ? alongRow(at, ["K", (j) => K.at(j, column)], { divisor })
    : downColumn(at, row, ["Q", (i) => Q.at(i, column)], { divisor, rest: otherHeads(step, "K") });
}

function throughMix(at) {
  const { step, out, row, column } = at;
  const [A, V] = [inputAt(step, "A"), inputAt(step, "V")];
  return out.key === "A"
    ? alongRow(at, ["V", (k) => V.at(column, k)])
    : downColumn(at, column, ["A", (i) => A.at(i, row)], { rest: otherHeads(step, "V") });
}

function throughMixOfExperts(at) {
  const { step, dY, out, value, row, column } = at;
  const outputs = stepsByName.get(step.inputs.Y);
  if (out.key === "Y") {
    const share = inputAt(step, "w").at(row, headsAt(outputs).chosen);
    return filledIn(value, "? × ?", [share, "w"], [dY.map.at(row, column), dY.title]);
  }
  if (column >= outputs.value.shape[0]) return remark("back_no_room", value);
  return alongRow(at, ["Y", (k) => matrixOf(outputs.value, column).at(row, k)]);
}

function throughLoss({ step, value, row, column }) {
  const [label, nScored] = [data.labels.ids[row], data.labels.ids.filter((id) => id >= 0).length];
  if (label < 0) return remark("back_not_scored", value);
  const p = matrixOf(data.backward.steps[step.name].value).at(row, column);
  return filledIn(value, `[ ? − ${Number(data.backward.columns[column] === label)} ] ÷ ${nScored}`, [p, "p"]);
}

function throughSoftmax(at) {
  const { step, dY, out, value, row, column } = at;
  if (step.topic === "probabilities") return throughLoss(at);
  const symbol = dY.title.slice(1);
  return out.key !== "s" && filledIn(value, "? × [ ? − ? ]",
    [stepOperand(step).map.at(row, column), symbol],
    [dY.map.at(row, column), dY.title],
    [factorOf(step, "m").at(row, 0), `Σ ${symbol} ${dY.title}`]);
}

function throughNorm(at) {
  const { step, dY, out, value, row, column } = at;
  const [X, isCentred] = [inputAt(step, "X"), "β" in step.weights];
  const factor = (name, t = row) => factorOf(step, name).at(t, 0);
  const unit = (t) => (X.at(t, column) - (isCentred ? factor("mean", t) : 0)) / factor("sigma", t);
  const heads = hasHeads(step) && step.shape[1] > 1 && say("back_all_other_heads");
  const rest = [heads, otherUses(out)].filter(Boolean).join(" + ");
  if (out.key === "β") return sumOfColumn(at, rest);
  if (out.key === "γ") return downColumn(at, column, ["X̂", unit], { rest });
  const isOffset = step.formula.includes("(1 + γ)");
  return filledIn(value, `[ ? × ? ${isCentred ? "− ? " : ""}− ? × ? ] ÷ ?`,
    [isOffset + matrixOf(data.weights[step.weights.γ]).at(0, column), isOffset ? "1 + γ" : "γ"],
    [dY.map.at(row, column), dY.title],
    ...(isCentred ? [[factor("g_mean"), "mean g"]] : []),
    [unit(row), "X̂"], [factor("along"), "mean(g ⊙ X̂)"], [factor("sigma"), "σ"]);
}

const throughUnit = ({ step, dY, value, row, column }) => filledIn(value, "[ ? − ? × ? ] ÷ ?",
  [dY.map.at(row, column), dY.title],
  [stepOperand(step).map.at(row, column), "Y"],
  [factorOf(step, "along").at(row, 0), "Σ dY ⊙ Y"],
  [factorOf(step, "length").at(row, 0), "√(Σ X² + ε)"]);

function throughRotation(at) {
  const { step, dY, value, row, column } = at;
  const { nPairs, factors } = data.backward.steps[step.name];
  if (column >= 2 * nPairs) return asItIs(at);
  const [pair, isFirst, gap] = step.formula.includes("2i+1")
    ? [column >> 1, column % 2 === 0, 1]
    : [column % nPairs, column < nPairs, nPairs];
  const partner = column + (isFirst ? gap : -gap);
  if (partner >= dY.map.columns) return remark("back_no_room", value);
  const term = (channel, name) =>
    [[dY.map.at(row, channel), `dY[${channel}]`], [matrixOf(factors[name]).at(row, pair), name]];
  return filledIn(value, `? × ? ${isFirst ? "+" : "−"} ? × ?`, ...term(column, "cos"), ...term(partner, "sin"));
}

function throughLookup(at) {
  const { step, dY, out, row } = at;
  const ids = matrixOf(stepsByName.get(step.inputs.ids).value);
  const rows = range(dY.map.rows).filter((t) => ids.at(0, t) === out.weight.tokens[row]);
  return sumOfColumn(at, otherUses(out), rows);
}

const WORKINGS = {
  linear: throughLinear,
  scores: throughScores,
  mix: throughMix,
  mix_experts: throughMixOfExperts,
  softmax: throughSoftmax,
  norm: throughNorm,
  unit: throughUnit,
  rotate: throughRotation,
  lookup: throughLookup,
  decay: (at) => at.out.key === "U" && bySlope(at),
  activation: bySlope, sigmoid: bySlope, cap: bySlope, scale: bySlope,
  multiply: bySlope, mask: bySlope, replace: bySlope,
  add: asItIs, split: asItIs, merge: asItIs,
};

/** Nothing for a kind of step in which no short sum makes one number. */
function backwardWorking(step, dY, out, [row, column]) {
  const isSymbol = out.key in step.inputs || out.key in step.weights;
  return isSymbol && WORKINGS[step.operation]?.({ step, dY, out, row, column, value: out.map.at(row, column) });
}
