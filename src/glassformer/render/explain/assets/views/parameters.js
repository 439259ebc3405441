// Where the parameters and the arithmetic go.

function shareFigure(title, rows) {
  const whole = total(rows.map((row) => row.at(-1)));
  const items = rows.map(([stack, part, value]) => ({
    label: placeName(stack, part),
    value,
    text: `${count(value)} · ${percent(value / whole)}`,
    part,
  }));
  return figure(say(title), `${say("total")} ${count(whole)}`, bars(items));
}

function parametersView() {
  return box("stack",
    heading("parameters"),
    prose("parameters"),
    prose("sums"),
    box("columns",
      shareFigure("by_component", data.parameters),
      shareFigure("flops_by_component", data.flops)));
}

addView({ name: "parameters", chapter: "accounts", draw: parametersView });
