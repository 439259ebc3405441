// The forward pass, one step at a time.

function pickCell(...cell) {
  change({ cell });
  document.querySelector(".sum").parentNode.scrollIntoView({ block: "nearest", behavior: "smooth" });
}

function stepFigures(step) {
  const inputs = Object.entries(step.inputs).map(([symbol, name]) => inputOperand(symbol, name));
  const result = stepOperand(step, say("result"), hasHeads(step) && headName(step));
  const small = { height: 10 };
  if (isProduct(step)) {
    const factors = factorsOf(step);
    const [row, column] = state.own.cell ?? [result.map.rows - 1, 0];
    const [rows, columns] = [[row, row + 1], [column, column + 1]];
    const outcome = operandFigure(result, { mark: { rows, columns }, pick: pickCell });
    const working = productFigure(step, factors, result.map, [row, column]);
    return [
      result.map.columns <= 8 ? box("columns", outcome, working) : [outcome, working],
      box("columns",
        operandFigure(factors[0], { ...small, mark: { rows } }),
        operandFigure(factors[1], { ...small, mark: { columns } })),
    ];
  }
  if (step.operation === "norm") {
    for (const [symbol, name] of Object.entries(step.weights)) {
      inputs.push({ ...weightOperand(symbol, name), whole: [1, step.shape.at(-1)] });
    }
  }
  const outcome = operandFigure(result, { mark: step.operation === "merge" && step.inputs.O && headBand(stepsByName.get(step.inputs.O)) });
  const sources = inputs.map((input) => operandFigure(input, { ...small, mark: step.operation === "split" && headBand(step) }));
  return result.map.columns <= 8 ? box("columns", outcome, sources) : [outcome, box("columns", sources)];
}

function stepFacts(step) {
  const meaning = (axis) => axis.split("·").map((letter) => say(`axis_${letter}`)).join(" × ");
  const axes = step.axes.map((axis, index) =>
    [index > 0 && "×", element("span", {}, element("b", {}, axis === "1" ? axis : `${axis} = ${count(step.shape[index])}`), meaning(axis))]);
  const costs = [[step.parameters, "parameter_count"], [step.flops, "product_flops"], [step.saved_bytes, "saved_bytes"]];
  return [
    box("facts", box("shape", axes)),
    box("facts", costs.map(([number, key]) => element("span", {}, element("b", {}, count(number)), ` ${say(key)}`))),
  ];
}

function forwardView() {
  const step = currentStep();
  const { title, text } = told(step);
  return walkFrame(title,
    element("p", { class: "prose" }, text),
    verdictOn(step),
    box("row", formulaAndCode(step.formula, step.code), stepFacts(step)),
    stepFigures(step),
    step.index === 0 && box("card welcome", say("welcome")));
}

addView({ name: "forward", chapter: "forward", steps: () => data.steps, draw: forwardView });
