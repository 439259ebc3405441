// One cell of a matrix product, taken apart into the row and the column that made it.

// The working of a product that differs from its formula would not add up.
const isProduct = (step) =>
  ["linear", "scores", "mix"].includes(step.operation) && step.verdict === "passed";

/** The two factors, each the way round in which it is multiplied. */
function factorsOf(step) {
  const [left, second] = Object.entries(step.inputs).map((input) => inputOperand(...input));
  if (step.operation === "mix") return [left, second];
  const right = second ?? weightOperand(...Object.entries(step.weights)[0]);
  const map = transposed(right.map);
  if (step.axes.at(-1) === "Nv") map.columnLabels = data.tokens.Nv;
  const whole = right.whole ? right.whole.toReversed() : [left.whole[1], step.shape.at(-1)];
  return [left, { ...right, title: `${right.title}ᵀ`, map, whole }];
}

const signed = (number) => (number < 0 ? `(${precise(number)})` : precise(number));

/** Every term that the page holds. A line breaks only between two of them. */
function termsOf([a, b], length) {
  const term = (k) => `${k ? "+ " : ""}${signed(a(k))} × ${signed(b(k))}`.replaceAll(" ", "\u00a0");
  return range(length).map(term).join(" ");
}

/** The sum written out, and then whatever else the formula does to it. */
function arithmetic(step, [a, b], { shown, length, value, bias }) {
  const sum = total(range(shown).map((k) => a(k) * b(k)));
  const divisor = step.operation !== "scores" ? 1 : step.scale ? 1 / step.scale : Math.sqrt(length);
  const noted = (text, note) => element("b", {}, text, " ", element("span", {}, `(${note})`));
  const parts = [noted(precise(sum), say("terms", { n: shown }))];
  if (shown < length) {
    // What the page has no room for is known only as the remainder.
    const rest = value * divisor - (bias ?? 0) - sum;
    parts.push(" + ", noted(signed(rest), say("other_terms", { n: count(length - shown) })));
  }
  if (bias !== undefined) parts.push(" + ", noted(signed(bias), say("bias")));
  const scaling = step.scale ? ` × ${precise(step.scale)}` : ` ÷ √${length}`;
  const whole = divisor === 1 ? parts : [shown < length ? ["[ ", parts, " ]"] : parts, scaling];
  const terms = shown > 32 ? { class: "sum terms many", tabindex: 0 } : { class: "sum terms" };
  return [
    element("p", terms, `${termsOf([a, b], shown)} =\u00a0${precise(sum)}`),
    element("p", { class: "sum answer" }, whole, " = ", element("strong", {}, precise(value))),
  ];
}

function productFigure(step, [left, right], result, [row, column]) {
  const [a, b] = [(k) => left.map.at(row, k), (k) => right.map.at(k, column)];
  const side = (key, { title }) => say(key, { of: title.replace(/_\w+/, "") });
  const map = {
    rows: 3,
    columns: left.map.columns,
    at: (strip, k) => [a(k), b(k), a(k) * b(k)][strip],
    rowLabels: [side("row", left), side("column", right), say("products")],
    columnLabels: left.map.columnLabels,
    axes: [null, left.map.axes[1]],
    height: 5,
    byRow: true,
    bare: true,
  };
  const [, bias] = Object.values(step.weights);
  const working = arithmetic(step, [a, b], {
    shown: map.columns,
    length: left.whole[1],
    value: result.at(row, column),
    bias: bias && matrixOf(data.weights[bias]).at(0, column),
  });
  const cell = `[${result.rowLabels[row]}, ${result.columnLabels?.[column] ?? column}]`;
  const detail = hasHeads(step) ? `${headName(step)} · ${cell}` : cell;
  return figure(say("product"), detail, heatmap(map), working);
}
