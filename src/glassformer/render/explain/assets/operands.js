// A step's values and weights as figures.
//
// An operand is { title, source, map, whole }: `whole` is its size before any cropping.

const SMALL = { height: 10 }; // a map beside the main one

function headName(step) {
  return say(step.value.caption, { n: ownHead(step, headsAt(step).chosen) });
}

/** What a map's `sums` should be for a step whose rows are shares of a whole. */
function sumsFor({ value, topic }) {
  const isCausal = topic === "decoder_weights"; // so the columns that are cropped hold zeros
  return isCausal || value.shape.at(-1) === value.whole.at(-1) || "shown";
}

/** Softmax sees only the differences within a row, so those get the colour. */
function contestOf(step) {
  const winner = (row) => {
    const [id, probability] = [data.guesses.ids[row][0], data.guesses.probabilities[row][0]];
    return { column: data.columns.indexOf(id), text: guessLine(id, probability) };
  };
  const isFinal = [step.name, step.inputs.Z].includes(stepsByName.get("probabilities").inputs.Z);
  return { scale: "contest", winner: isFinal && winner };
}

/** How to draw what a step computes. That does not hold for another value, such as its gradient. */
function styleOf(step) {
  if (step.value !== stepsByName.get(step.name)?.value) return {};
  const isUnsigned = ["softmax", "sigmoid", "shares"].includes(step.operation);
  return {
    scale: isUnsigned ? (hasHeads(step) ? "share" : "size") : undefined,
    sums: ["softmax", "shares"].includes(step.operation) && sumsFor(step),
    ...(step.axes.at(-1) === "Nv" && contestOf(step)),
  };
}

function stepOperand(step, title, source) {
  const map = { ...stepMatrix(step, hasHeads(step) ? headsAt(step).chosen : 0), ...styleOf(step) };
  const whole = [1, ...step.value.whole].slice(-2);
  return { title, source, map: step.value.areIds ? asIds(map) : map, whole };
}

/** The numbers of tokens or of experts are names, so their size gets no colour. */
function asIds(map) {
  const text = (row, column) => String(map.at(row, column));
  const sizes = { cell: [3.4, 6], height: Math.max(3, 1.5 * map.rows) };
  const plain = { at: () => 0.06, scale: "share", bare: true };
  return { ...map, ...sizes, ...plain, rowLabels: map.rowLabels ?? ["id"], text, tip: text };
}

function inputOperand(symbol, name) {
  const [step, current] = [stepsByName.get(name), currentStep()];
  const elsewhere = stackOf(step) !== stackOf(current) || step.layer !== current.layer;
  const place = elsewhere ? `${placeName(step.stack, step.layer ?? step.part)} · ` : "";
  const source = say("from_step", { step: place + told(step).title });
  return stepOperand(step, symbol, hasHeads(step) ? `${source} · ${headName(step)}` : source);
}

function weightOperand(symbol, name) {
  const map = matrixOf(data.weights[name]);
  const axes = [say("outputs"), say("inputs")];
  const labels = map.rows === 1 ? { rowLabels: [symbol] } : { axes };
  return { title: symbol, source: say("weight"), map: { ...map, ...labels } };
}

function operandFigure({ title, source, map, whole }, extras, ...below) {
  const [shown, all] = [[map.rows, map.columns], whole].map(dimensions);
  const isVocabulary = map.columnLabels === data.tokens.Nv && map.columns < whole[1];
  const detail = [
    source,
    shown === all ? all : say("cropped", { shown, whole: all }),
    isVocabulary && say("cropped_vocabulary", { shown: map.columns, whole: count(whole[1]) }),
  ];
  return figure(title, detail.filter(Boolean).join(" · "), heatmap({ ...map, ...extras }), below);
}

/** The columns that the chosen head has, where all heads lie side by side. */
function headBand(headed) {
  if (!hasHeads(headed)) return undefined;
  const [head, width] = [ownHead(headed, headsAt(headed).chosen), headed.shape.at(-1)];
  return { columns: [head * width, (head + 1) * width] };
}
