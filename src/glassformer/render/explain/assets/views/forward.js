// The forward pass, one step at a time.

function productFigures(step, result) {
  const { rows: length, winner } = result.map;
  const cell = state.own.cell ?? [length - 1, winner ? Math.max(0, winner(length - 1).column) : 0];
  const [factors, { rows, columns }] = [factorsOf(step), cellMark(cell)];
  const choice = { mark: { rows, columns }, pick: (...cell) => workOut({ cell }) };
  const outcome = operandFigure(result, choice, hint(say("product_hint")));
  const working = productFigure(step, factors, result.map, cell);
  return [
    result.map.columns <= 8 ? box("columns", outcome, working) : [outcome, working],
    box("columns",
      operandFigure(factors[0], { ...SMALL, mark: { rows } }),
      operandFigure(factors[1], { ...SMALL, mark: { columns } })),
  ];
}

function stepFigures(step) {
  const result = stepOperand(step, say("result"), hasHeads(step) && headName(step));
  if (isProduct(step)) return productFigures(step, result);
  const inputs = Object.entries(step.inputs).map((input) => inputOperand(...input));
  for (const weight of step.operation === "norm" ? Object.entries(step.weights) : []) {
    inputs.push({ ...weightOperand(...weight), whole: [1, step.shape.at(-1)] });
  }
  const merged = step.operation === "merge" && stepsByName.get(step.inputs.O);
  const outcome = operandFigure(result, { mark: merged && headBand(merged) });
  const mark = step.operation === "split" && headBand(step);
  const sources = inputs.map((input) => operandFigure(input, { ...SMALL, mark }));
  return result.map.columns <= 8
    ? box("columns", outcome, sources)
    : [outcome, box("columns", sources)];
}

function shapeOf(step) {
  const axis = (letters, index) => [
    index > 0 && "×",
    element("span", {},
      element("b", {}, letters === "1" ? letters : `${letters} = ${count(step.shape[index])}`),
      axisName(letters)),
  ];
  return box("facts", box("shape", step.axes.map(axis)));
}

/** Each cost as its arithmetic. The picture is of one head, so FLOPs say whose they are. */
function costsOf(step) {
  const cost = (text, ...words) => {
    const [, working, result] = text.match(/^(.*= )?(.*)$/);
    const meaning = words.filter(Boolean).join(" · ");
    return element("span", {}, working, element("b", {}, result), ` ${meaning}`);
  };
  const heads = step.head_flop_sum && say("all_heads", { n: step.shape[1] });
  const flops = say(step.flops && !step.flop_sum ? "measured_flops" : "product_flops");
  return box("facts costs",
    cost(step.parameter_sum || count(step.parameters), say("parameter_count")),
    heads && cost(step.head_flop_sum, say("flops"), say("this_head")),
    cost(step.flop_sum || count(step.flops), flops, heads),
    cost(count(step.saved_bytes), say("saved_bytes")));
}

function forwardView() {
  const step = currentStep();
  const { title, text } = told(step);
  return walkFrame(title,
    element("p", { class: "prose" }, text),
    verdictOn(step),
    box("row", formulaAndCode(step.formula, step.code), shapeOf(step)),
    costsOf(step),
    stepFigures(step),
    step.index === 0 && box("card welcome", say("welcome")));
}

addView({ name: "forward", chapter: "forward", steps: () => data.steps, draw: forwardView });
