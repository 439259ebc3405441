// The check of the formulas.

function verdictRow(step) {
  const onclick = () => goTo("forward", { step: step.name, cell: null });
  const link = element("button", { onclick }, element("code", {}, step.name));
  return box("verdict", link, verdictOn(step));
}

/** The largest difference for each kind of step. */
function differenceBars() {
  const worst = new Map();
  for (const [name, written] of Object.entries(data.check.differences)) {
    const step = stepsByName.get(name);
    const [label, value] = [told(step).title, written === "inf" ? Infinity : Number(written)];
    if (step.verdict === "not_checked" || !(value > (worst.get(label)?.value ?? -1))) continue;
    const text = value ? withMinus(value.toExponential(1)) : "0";
    worst.set(label, { label, value, text, part: step.verdict === "failed" ? "bad" : step.part });
  }
  return bars([...worst.values()]);
}

function checkView() {
  const { verdict, label, nRecomputed, largest, chain } = data.check;
  const rows = data.steps.filter(verdictOn).map(verdictRow);
  return box("stack",
    marked("h2", verdict, say(label)),
    prose("check"),
    data.backward && element("button", { class: "row", onclick: () => goTo("backward_check") },
      marked("b", data.backward.verdict, `${say(`backward_${data.backward.verdict}`)} →`)),
    headlines(
      [count(nRecomputed), say("steps_checked")],
      [largest, say("step_difference")],
      [chain ?? say("step_not_checked"), say("chain_difference")]),
    rows.length > 0 && box("card", element("b", {}, say("changed_steps")), rows),
    figure(say("differences"), "", differenceBars()));
}

addView({ name: "check", chapter: "accounts", draw: checkView });
