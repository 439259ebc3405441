// The prediction before an ablation, beside the one after it.

const SIDES = [["unablated", 1], ["ablated", 2]]; // a shift is [id, before, after]
const likeliestOn = (side, shifts) => shifts.reduce((best, shift) => (shift[side] > best[side] ? shift : best));

/** One token's two probabilities in each row. */
function shiftMap(shifts) {
  const at = (row, column) => shifts[row][column + 1];
  return {
    rows: shifts.length,
    columns: 2,
    rowLabels: shifts.map(([id]) => data.names[id]),
    columnLabels: [say("before_ablation"), say("after_ablation")],
    scale: "size",
    at,
    text: (...cell) => percent(at(...cell)),
    cell: [5, 12],
    height: 2.4 * shifts.length,
    bare: true,
  };
}

/** The likeliest token at each position, on each side. */
function positionsMap(chosen) {
  const best = (row, column) => likeliestOn(column + 1, data.intervention.shifts[row]);
  const at = (row, column) => best(row, column)[column + 1];
  return {
    ...shiftMap(data.intervention.shifts.map(([first]) => first)),
    rowLabels: data.tokens.T.map((token) => `${token} →`),
    scale: "share",
    at,
    text: (...cell) => guessLine(best(...cell)[0], at(...cell)),
    mark: { rows: [chosen, chosen + 1] },
    pick: (position) => change({ position }),
    height: 1.8 * data.tokens.T.length,
  };
}

function interventionView({ position }) {
  const { replaced } = data.intervention;
  const open = (index) => goTo("forward", { step: `${replaced[index].step}.replaced`, head: replaced[index].heads?.[0] });
  const where = say("after", { token: data.tokens.T[position] });
  return box("stack",
    heading("intervention"),
    prose("intervention"),
    chips("replaced", say("see_step"), replaced.map(({ name }, index) => [index, name]), null, open),
    box("columns top",
      figure(say("likeliest"), where, heatmap(shiftMap(data.intervention.shifts[position]))),
      figure(say("every_position"), "", heatmap(positionsMap(position)))));
}

addView({
  name: "intervention",
  chapter: "prediction",
  fields: { position: () => oneOf(range(data.tokens.T.length), data.intervention.place) },
  draw: interventionView,
});

// Every other view shows the changed model, so each has the two predictions above it.
controls.push({
  name: "shift",
  draw() {
    if (!data.intervention || state.view === "intervention") return null;
    const { place } = data.intervention;
    const shifts = data.intervention.shifts[place];
    const where = place < data.tokens.T.length - 1 && element("p", {}, muted(say("after", { token: data.tokens.T[place] })));
    return box("shift", where, SIDES.map(([label, side]) => {
      const first = [...shifts].sort((a, b) => b[side] - a[side]).slice(0, 3);
      return element("p", {}, muted(say(label)), first.map((shift) => element("bdi", {}, guessLine(shift[0], shift[side]))));
    }));
  },
});
