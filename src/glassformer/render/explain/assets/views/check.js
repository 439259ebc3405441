// The check of the formulas.

function verdictRow(step) {
  const onclick = () => goTo("forward", { step: step.name, cell: null });
  const link = element("button", { onclick }, element("code", {}, step.name));
  return box("verdict", link, verdictOn(step));
}

function checkView() {
  const { verdict, label, nRecomputed, largest, chain, differences } = data.check;
  const verdictOf = (name) => stepsByName.get(name).verdict;
  const checked = Object.entries(differences).filter(([name]) => verdictOf(name) !== "not_checked");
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
    figure(say("differences"), "", differenceBars(checked, verdictOf)));
}

addView({ name: "check", chapter: "accounts", draw: checkView });
