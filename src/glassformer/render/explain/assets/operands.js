// A step's values and weights as figures.
//
// An operand is { title, source, map, whole }: `whole` is its size before any cropping.

function stepOperand(step, title, source) {
  const isUnsigned = ["softmax", "sigmoid", "shares"].includes(step.operation);
  const scale = isUnsigned ? (hasHeads(step) ? "share" : "size") : undefined;
  const map = { ...stepMatrix(step, hasHeads(step) ? headsAt(step).chosen : 0), scale };
  const whole = [1, ...step.value.whole].slice(-2);
  return { title, source, map: step.value.areIds ? asIds(map) : map, whole };
}

/** The numbers of tokens or of experts are names, so their size gets no colour. */
function asIds(map) {
  const text = (row, column) => String(map.at(row, column));
  const tip = (row, column) => `${map.columnLabels?.[column] ?? map.rowLabels[row]}  ${text(row, column)}`;
  const height = Math.max(3, 1.5 * map.rows);
  return { ...map, rowLabels: map.rowLabels ?? ["id"], at: () => 0.06, scale: "share", text, tip, cell: [3.4, 6], height, bare: true };
}

function inputOperand(symbol, name) {
  const step = stepsByName.get(name);
  const current = currentStep();
  const elsewhere = stackOf(step) !== stackOf(current) || step.layer !== current.layer;
  const place = elsewhere ? `${placeName(step.stack, step.layer ?? step.part)} · ` : "";
  const source = say("from_step", { step: place + told(step).title });
  return stepOperand(step, symbol, hasHeads(step) ? `${source} · ${headName(step)}` : source);
}

function weightOperand(symbol, name) {
  const map = matrixOf(data.weights[name]);
  return { title: symbol, source: say("weight"), map: map.rows === 1 ? { ...map, rowLabels: [symbol] } : map };
}

function operandFigure({ title, source, map, whole }, extras) {
  const [shown, all] = [[map.rows, map.columns], whole].map((sizes) => sizes.map(count).join(" × "));
  let size = shown === all ? all : say("cropped", { shown, whole: all });
  if (map.columnLabels === data.tokens.Nv && map.columns < whole[1]) {
    size += ` · ${say("cropped_vocabulary", { shown: map.columns, whole: count(whole[1]) })}`;
  }
  return figure(title, [source, size].filter(Boolean).join(" · "), heatmap({ ...map, ...extras }));
}

/** The columns that the chosen head has, where all heads lie side by side. */
function headBand(headed) {
  if (!hasHeads(headed)) return undefined;
  const [head, width] = [ownHead(headed, headsAt(headed).chosen), headed.shape.at(-1)];
  return { columns: [head * width, (head + 1) * width] };
}

function headName(step) {
  return say(step.value.caption, { n: ownHead(step, headsAt(step).chosen) });
}
