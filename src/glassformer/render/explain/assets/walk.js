// A walk is a view that goes through the model a step at a time, beside the diagram.

const stackOf = (step) => (step.stack === "output" ? mainStack : step.stack);
const currentStep = () => stepsByName.get(state.own.step);

/** The step itself, or else the first of its inputs, that has heads to choose among. */
const headedAt = (step) =>
  [step, ...Object.values(step.inputs).map((name) => stepsByName.get(name))].find(hasHeads);

/** What a view that has `steps` gets besides its own. */
const asWalk = (view) => ({
  fields: {
    step: () => oneOf(view.steps().map((step) => step.name)),
    head({ step }) { // or which of a token's experts
      const headed = headedAt(stepsByName.get(step));
      return oneOf(range(headed ? headsAt(headed).shown : 1));
    },
    cell: ({ step }) => cellIn(...[1, ...stepsByName.get(step).value.shape].slice(-2)),
    ...view.fields,
  },
  layerBy: walkLayers,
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

/** From a step outside the layers, to the nearest layer that lies in that direction. */
function walkLayers(by) {
  const { layer, index } = currentStep();
  if (layer !== null) return walkToLayer(layer + by);
  const ahead = currentView().steps()
    .filter((step) => step.layer !== null && by * (step.index - index) > 0);
  const [nearest] = ahead.sort((a, b) => by * (a.index - b.index));
  if (nearest) walkTo(nearest);
}

/** Such as ["Decoder", "layer 1", "Cross-attention", "Scores"]. */
function placeInWalk() {
  const step = currentStep();
  const layer = step.layer !== null && say("layer_n", { n: step.layer });
  const names = [say(stackOf(step)), layer, partName(step.stack, step.part), told(step).title];
  return [...new Set(names.filter(Boolean))];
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
  const headed = headedAt(step);
  const layers = numbered(data.layers[step.stack]);
  return [
    step.layer !== null && chips("layer", say("layer"), layers, step.layer, walkToLayer),
    headed && headControls(headed),
  ];
}

/** On a narrow screen the diagram folds into this bar, which stays in sight and opens it. */
function locator(current) {
  const mark = ({ part, steps }) =>
    element("i", { class: steps.includes(current) ? "here" : "", style: tintedBy(part) });
  const stacks = data.stacks.map((stack) =>
    element("span", {}, boxesOf(stack, layerOnShow(stack, current)).map(mark)));
  const onclick = ({ currentTarget: bar }) => (bar.ariaExpanded = bar.ariaExpanded === "false");
  return element("button", { id: "locator", title: say("diagram"), "aria-expanded": false, onclick },
    element("b", {}, placeInWalk().join(" › ")),
    element("span", { class: "miniature" }, stacks));
}

/** The diagram, the step's neighbours, its title and its controls, and then `content`. */
function walkFrame(title, ...content) {
  const [step, route] = [currentStep(), currentView().steps()];
  const { steps } = boxOf(step);
  const siblings = route.filter((other) => steps.includes(other));
  const options = siblings.map((sibling) => [sibling.index, told(sibling).title]);
  const buttons = choices("step", options, step.index, (index) => walkTo(data.steps[index]));
  const [strip, chosen] = [box("chips strip", buttons), buttons[siblings.indexOf(step)]];
  afterDrawing(() => (strip.scrollLeft = chosen.offsetLeft - strip.offsetLeft - 4 * look.rem));
  return box("walk",
    element("aside", { class: "card" }, locator(step), diagram(step, route)),
    element("article", { class: "stack", style: tintedBy(step.part) },
      siblings.length > 1 && strip,
      box("row title", element("h2", {}, title), element("code", {}, step.name), stepControls(step)),
      content));
}
