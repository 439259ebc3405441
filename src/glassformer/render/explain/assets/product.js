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

const notedTerm = (text, note) =>
  element("b", {}, text, " ", element("span", {}, "(", typeset(note), ")"));
const answerLine = (parts, value) =>
  element("p", { class: "sum answer" }, parts, " = ", element("strong", {}, precise(value)));

/** Chooses a cell, and brings its working to the reader: aloud for the keys, or else into sight. */
function workOut(wishes) {
  change(wishes);
  const answer = document.querySelector(".answer");
  if (document.activeElement.matches(".plot")) announce(answer.textContent);
  else answer.closest(".card").scrollIntoView({ block: "nearest", behavior: "smooth" });
}

/** What attention's scores are divided by, and how that is written. */
const divisorOf = ({ scale }, width) => scale !== 1 && (scale
  ? { by: 1 / scale, text: ` × ${precise(scale)}` }
  : { by: Math.sqrt(width), text: ` ÷ √${width}` });

/**
 * Σₖ a(k) × b(k) as { strips, lines }: a map of its terms, and its arithmetic. Each side is
 * [name, at]. `along` is the map whose columns are the terms, of which there are `length` in all,
 * and `rest` names anything else that is in the sum.
 */
function productWorking(value, [[left, a], [right, b]], { along, length, divisor, bias, rest }) {
  const shown = along.columns;
  const sum = total(range(shown).map((k) => a(k) * b(k)));
  const parts = [notedTerm(precise(sum), say("terms", { n: shown }))];
  const others = [shown < length && say("other_terms", { n: count(length - shown) }), rest]
    .filter(Boolean);
  // What the page has no room for is known only as the remainder.
  const remainder = value * (divisor ? divisor.by : 1) - (bias ?? 0) - sum;
  if (others.length) parts.push(" + ", notedTerm(signed(remainder), others.join(" + ")));
  if (bias !== undefined) parts.push(" + ", notedTerm(signed(bias), say("bias")));
  const whole = divisor ? [others.length ? ["[ ", parts, " ]"] : parts, divisor.text] : parts;
  const terms = shown > 32 ? { class: "sum terms many", tabindex: 0 } : { class: "sum terms" };
  const strips = {
    rows: 3,
    columns: shown,
    at: (strip, k) => [a(k), b(k), a(k) * b(k)][strip],
    rowLabels: [left, right, say("products")].map((name) => name.replace(/_\w+/, "")),
    columnLabels: along.columnLabels,
    axes: [null, along.axes[1]],
    height: 5,
    byRow: true,
    bare: true,
  };
  const written = element("p", terms, `${termsOf([a, b], shown)} =\u00a0${precise(sum)}`);
  return { strips, lines: [written, answerLine(whole, value)] };
}

function productFigure(step, [left, right], result, [row, column]) {
  const sides = [
    [say("row", { of: left.title }), (k) => left.map.at(row, k)],
    [say("column", { of: right.title }), (k) => right.map.at(k, column)],
  ];
  const [[, bias], length] = [Object.values(step.weights), left.whole[1]];
  const { strips, lines } = productWorking(result.at(row, column), sides, {
    along: left.map,
    length,
    divisor: step.operation === "scores" && divisorOf(step, length),
    bias: bias && matrixOf(data.weights[bias]).at(0, column),
  });
  const cell = `[${result.rowLabels[row]}, ${result.columnLabels?.[column] ?? column}]`;
  const detail = hasHeads(step) ? `${headName(step)} · ${cell}` : cell;
  return figure(say("product"), detail, heatmap(strips), lines);
}
