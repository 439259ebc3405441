// A walk is a view that goes through the model a step at a time, beside the diagram.

const stackOf = (step) => (step.stack === "output" ? mainStack : step.stack);
const currentStep = () => stepsByName.get(state.own.step);

const walkFields = (view) => ({
  step: () => oneOf(view.steps().map((step) => step.name)),
  head: () => oneOf(range(data.shownHeads)), // or which of a token's experts
  cell: ({ step }) => cellIn(...[1, ...stepsByName.get(step).value.shape].slice(-2)),
});

const walkTo = (step) => change({ step: step.name, cell: null });

/** The same step in another layer, or that layer's first if it has no such step. */
function walkToLayer(layer) {
  const [{ name, stack }, steps] = [currentStep(), currentView().steps()];
  const twin = steps.find((step) => step.name === name.replace(/blocks\.\d+/, `blocks.${layer}`));
  const first = steps.find((step) => step.stack === stack && step.layer === layer);
  if (twin) change({ step: twin.name });
  else if (first) walkTo(first);
}

function walkLayers(by) {
  if (currentStep().layer !== null) walkToLayer(currentStep().layer + by);
}

function headControls(step) {
  const { whole, shown, chosen } = headsAt(step);
  const isChoice = step.value.caption === "choice_n";
  const [label, cropped] = isChoice ? ["choice_label", "cropped"] : ["head_label", "cropped_heads"];
  return [
    chips("head", say(label), numbered(shown), chosen, (head) => change({ head })),
    shown < whole && muted(say(cropped, { shown, whole })),
  ];
}

function stepControls(step) {
  const inputs = Object.values(step.inputs).map((name) => stepsByName.get(name));
  const headed = [step, ...inputs].find(hasHeads);
  const layers = numbered(data.layers[step.stack]);
  return [
    step.layer !== null && chips("layer", say("layer"), layers, step.layer, walkToLayer),
    headed && headControls(headed),
  ];
}

/** The diagram, the step's neighbours, its title and its controls, and then `content`. */
function walkFrame(title, ...content) {
  const [step, route] = [currentStep(), currentView().steps()];
  const siblings = route.filter((other) => boxOf(step).steps.includes(other));
  const options = siblings.map((sibling) => [sibling.index, told(sibling).title]);
  const strip = choices("step", options, step.index, (index) => walkTo(data.steps[index]));
  return box("walk",
    element("aside", { class: "card" }, diagram(step, route)),
    element("article", { class: "stack", style: tintedBy(step.part) },
      siblings.length > 1 && box("chips strip", strip),
      box("row title", element("h2", {}, title), element("code", {}, step.name), stepControls(step)),
      content));
}
