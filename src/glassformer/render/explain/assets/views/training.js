// One training step: the loss, the gradient on its way back, and the update.

function lossFigure() {
  const items = data.training.losses.map(([position, value]) => ({
    label: `${data.tokens.T[position]} → ${data.labels.names[position]}`,
    value,
    text: `${value.toFixed(2)}   p = ${percent(Math.exp(-value))}`,
  }));
  return figure(say("targets"), `${say("input")} → ${say("label")}`, bars(items));
}

function gradientFigure() {
  const items = data.training.gradients.map(([stack, place, value]) => ({
    label: placeName(stack, place),
    value,
    text: value.toPrecision(3),
    part: typeof place === "number" ? "accent" : place,
  }));
  return figure(say("gradient_norms"), "", bars(items));
}

function flowFigure(stack) {
  const norms = data.training.flow[stack].toReversed();
  const map = {
    rows: norms.length,
    columns: norms[0].length,
    rowLabels: streamLabels(norms.length),
    columnLabels: data.tokens[stack === mainStack ? "T" : "S"],
    scale: "size",
    at: (row, position) => norms[row][position],
    height: hasSource ? 1.5 * norms.length : 20,
  };
  return figure(say("flow"), say(stack), heatmap(map), stack === mainStack && muted(story().passages.flow));
}

function adamWorking() {
  const { adam, update } = data.training;
  const lines = adam.map(([rule, numbers, result]) => [
    formula(rule),
    muted(numbers && `= ${withMinus(numbers)}`),
    element("b", {}, `= ${withMinus(result)}`),
  ]);
  const real = `${say("optimizer_gave")} ${withMinus(update.optimizer_after.toFixed(7))}`;
  return box("card", element("code", {}, `w = ${update.name}`), box("working", lines), element("p", { class: "sum" }, muted(real)));
}

function trainingView() {
  const { before, after, flow } = data.training;
  const section = (key) => element("h3", {}, say(key));
  return box("stack",
    heading("training"),
    prose("targets"),
    lossFigure(),
    section("gradients"),
    prose("gradient"),
    box("columns top", gradientFigure(), box("stack", Object.keys(flow).reverse().map(flowFigure))),
    section("adam"),
    prose("adam"),
    adamWorking(),
    section("outcome"),
    prose("outcome"),
    headlines([before.toFixed(4), say("loss_before")], [after.toFixed(4), say("loss_after")]));
}

addView({ name: "training", chapter: "training", draw: trainingView });
