// The check of the formulas.

function verdictList() {
  const rows = data.steps.filter(verdictOn).map((step) =>
    box("verdict", element("button", { onclick: () => goTo("forward", { step: step.name, cell: null }) }, element("code", {}, step.name)), verdictOn(step)));
  return rows.length > 0 && box("card", element("b", {}, say("changed_steps")), rows);
}

function checkView() {
  const { verdict, label, nRecomputed, differences, largest, chain } = data.check;
  const worst = new Map();
  for (const [name, text] of Object.entries(differences)) {
    const step = stepsByName.get(name);
    const label = told(step).title;
    const value = text === "inf" ? Infinity : Number(text);
    const part = step.verdict === "failed" ? "bad" : step.part;
    if (step.verdict !== "not_checked" && value > (worst.get(label)?.value ?? -1)) worst.set(label, { label, value, part });
  }
  const items = [...worst.values()].map((item) => ({ ...item, text: item.value ? withMinus(item.value.toExponential(1)) : "0" }));
  return box("stack",
    marked("h2", verdict, say(label)),
    prose("check"),
    headlines(
      [count(nRecomputed), say("steps_checked")],
      [largest, say("step_difference")],
      [chain ?? say("step_not_checked"), say("chain_difference")]),
    verdictList(),
    figure(say("differences"), "", bars(items)));
}

addView({ name: "check", chapter: "accounts", draw: checkView });
