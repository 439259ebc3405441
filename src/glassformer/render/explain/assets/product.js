// One cell of a matrix product, taken apart into the row and the column that made it.

// The working of a product that differs from its formula would not add up.
const isProduct = (step) => ["linear", "scores", "mix"].includes(step.operation) && step.verdict === "passed";

/** The two factors, each the way round in which it is multiplied. */
function factorsOf(step) {
  const [[symbol, first], [otherSymbol, second] = []] = Object.entries(step.inputs);
  const left = inputOperand(symbol, first);
  if (step.operation === "mix") return [left, inputOperand(otherSymbol, second)];
  const right = second ? inputOperand(otherSymbol, second) : weightOperand(...Object.entries(step.weights)[0]);
  const map = transposed(right.map);
  if (step.axes.at(-1) === "Nv") map.columnLabels = data.tokens.Nv;
  const whole = right.whole ? right.whole.toReversed() : [left.whole[1], step.shape.at(-1)];
  return [left, { ...right, title: `${right.title}ᵀ`, map, whole }];
}

/** The sum written out: its first terms, and then whatever else the formula does to it. */
function arithmetic(step, [a, b], { shown, length, value, bias }) {
  const sum = total(range(shown).map((k) => a(k) * b(k)));
  const divisor = step.operation !== "scores" ? 1 : step.scale ? 1 / step.scale : Math.sqrt(length);
  const signed = (number) => (number < 0 ? `(${precise(number)})` : precise(number));
  const noted = (text, note) => element("b", {}, text, " ", element("span", {}, `(${note})`));
  const terms = range(shown > 4 ? 3 : shown).map((k) => `${signed(a(k))} × ${signed(b(k))}`);
  const written = `${[...terms, ...(shown > 4 ? ["…"] : [])].join(" + ")} = `;
  const answer = element("strong", {}, precise(value));
  if (shown === length && divisor === 1 && bias === undefined) return element("p", { class: "sum" }, written, answer);

  const parts = [noted(precise(sum), say("terms", { n: shown }))];
  if (shown < length) {
    // What the page has no room for is known only as the remainder.
    const rest = value * divisor - (bias ?? 0) - sum;
    parts.push(" + ", noted(signed(rest), say("other_terms", { n: count(length - shown) })));
  }
  if (bias !== undefined) parts.push(" + ", noted(signed(bias), say("bias")));
  const scaling = step.scale ? ` × ${precise(step.scale)}` : ` ÷ √${length}`;
  const whole = divisor === 1 ? parts : [shown < length ? ["[ ", parts, " ]"] : parts, scaling];
  return [element("p", { class: "sum" }, written, precise(sum)), element("p", { class: "sum" }, whole, " = ", answer)];
}

function productFigure(step, [left, right], result, [row, column]) {
  const [a, b] = [(k) => left.map.at(row, k), (k) => right.map.at(k, column)];
  const map = {
    rows: 3,
    columns: left.map.columns,
    at: (strip, k) => [a(k), b(k), a(k) * b(k)][strip],
    rowLabels: [say("row", { of: left.title }), say("column", { of: right.title }), say("products")],
    columnLabels: left.map.columnLabels,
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
  const place = `[${result.rowLabels[row]}, ${result.columnLabels?.[column] ?? column}]`;
  return figure(say("product"), `${place} · ${say("product_hint")}`, heatmap(map), working);
}
