// The model as boxes and wires. It is drawn from the steps, so it follows the model.

const COLUMN = { width: 150, gutter: 26, box: 112, branch: 134 };
const ARROW = {
  id: "arrow",
  markerUnits: "userSpaceOnUse",
  markerWidth: 5,
  markerHeight: 6,
  refX: 5,
  refY: 3,
  orient: "auto-start-reverse",
};

/** Each run of steps that belongs to one part, in the layer on show. */
function boxesOf(stack, layer) {
  const boxes = [];
  for (const step of data.steps) {
    const inStack = step.stack === stack || (stack === mainStack && step.stack === "output");
    if (!inStack || (step.layer !== null && step.layer !== layer)) continue;
    const inLayer = step.layer !== null;
    const goesOn = boxes.at(-1)?.part === step.part && boxes.at(-1).inLayer === inLayer;
    if (!goesOn) boxes.push({ part: step.part, inLayer, steps: [] });
    boxes.at(-1).steps.push(step);
  }
  return boxes;
}

/** The layer of a stack that the reader is in, has just left, or comes to next. */
function layerOnShow(stack, current) {
  if (current.stack === stack && current.layer !== null) return current.layer;
  const inLayers = data.steps.filter((step) => step.stack === stack && step.layer !== null);
  return inLayers.at(current.index < inLayers[0]?.index ? 0 : -1)?.layer;
}

const boxOf = (step) =>
  boxesOf(stackOf(step), layerOnShow(stackOf(step), step)).find((item) => item.steps.includes(step));

function partName(stack, part) {
  return say(stack === "decoder" && part === "attention" ? "masked_attention" : part);
}

const isSum = (item) => item.steps[0].topic === "residual";

/** In a parallel block, the last sublayer's boxes. They stand beside the others. */
function branchOf(boxes) {
  const [first, last] = boxes.flatMap((item, index) => (isSum(item) ? index : [])).slice(-2);
  const isParallel = last > first + 1 && boxes[last].steps[0].variant === "parallel";
  return isParallel ? boxes.slice(first + 1, last) : [];
}

/** From `y` down. Returns the boxes. */
function placeBoxes(boxes, x, y) {
  boxes.forEach((item, index) => {
    if (index > 0) y += item.inLayer === boxes[index - 1].inLayer ? 15 : item.inLayer ? 38 : 24;
    const height = item.part === "add" ? 18 : item.part.endsWith("norm") ? 20 : 28;
    const width = item.part === "add" ? height : COLUMN.box;
    y = Math.max(y, item.lowest ?? 0);
    Object.assign(item, { x, width, top: y, middle: y + height / 2, bottom: y + height });
    y += height;
  });
  return boxes;
}

/** A stack's trunk from `left` on, and any branch beside it, which ends above its sum. */
function layOutStack(stack, layer, left) {
  const all = boxesOf(stack, layer);
  const branch = branchOf(all);
  const boxes = all.filter((item) => !branch.includes(item));
  const x = left + COLUMN.width / 2;
  placeBoxes(boxes, x, 26);
  if (!branch.length) return { stack, layer, boxes, branch, left, width: COLUMN.width };
  placeBoxes(branch, x + COLUMN.branch, boxes.find((item) => item.inLayer).top);
  const sum = all[all.indexOf(branch.at(-1)) + 1];
  sum.lowest = branch.at(-1).bottom + 6;
  placeBoxes(boxes, x, 26);
  return { stack, layer, boxes, branch, sum, left, width: COLUMN.width + COLUMN.branch };
}

const wire = (path, kind = "") => shape("path", { class: `wire ${kind}`, d: path });
const wiresDown = (boxes) =>
  boxes.slice(1).map((item, index) => wire(`M${item.x} ${boxes[index].bottom}V${item.top}`));

/** From the start of the layer, through the branch, to its sum. */
function branchWires(branch, sum) {
  const [first, last] = [branch[0], branch.at(-1)];
  return [
    wire(`M${sum.x} ${first.top - 9}H${first.x}V${first.top}`),
    wiresDown(branch),
    wire(`M${last.x} ${last.bottom}V${sum.middle}H${sum.x + sum.width / 2}`),
  ];
}

/** The way round a sublayer: from the box that made X, or the start of the layer, to the sum. */
function bypass(boxes, index) {
  const sum = boxes[index];
  const source = stepsByName.get(sum.steps[0].inputs.X);
  const before = boxes.findIndex((item) => item.steps.includes(source));
  const start = before < 0 ? boxes.find((item) => item.inLayer) : boxes[before + 1];
  const side = sum.x + COLUMN.box / 2 + 10;
  return wire(`M${sum.x} ${start.top - 9}H${side}V${sum.middle}H${sum.x + sum.width / 2}`);
}

function drawBox(stack, item, current, route) {
  const { x, width, top, middle, bottom, part, steps } = item;
  const rounding = part === "add" ? 9 : 6;
  const first = route.find((step) => steps.includes(step));
  const open = () => first && walkTo(first);
  const attributes = {
    id: `box-${steps[0].index}`,
    class: steps.some((step) => step.origin || step.verdict === "failed") ? "node own" : "node",
    style: tintedBy(part),
    role: "button",
    tabindex: 0,
    "aria-label": partName(stack, part),
    "aria-pressed": steps.includes(current),
    onclick: open,
    onkeydown: (event) => {
      if (event.key !== "Enter" && event.key !== " ") return;
      event.preventDefault();
      open();
    },
  };
  return shape("g", attributes,
    shape("rect", { x: x - width / 2, y: top, width, height: bottom - top, rx: rounding }),
    shape("text", { x, y: middle - 0.5 }, part === "add" ? "+" : partName(stack, part)));
}

/** Around the layer on show. A stack that is one step, or has no blocks, has none. */
function drawFrame({ stack, layer, left, width }, inside) {
  const { x } = inside[0];
  const depth = data.layers[stack];
  const partsOf = (each) => boxesOf(stack, each).map((item) => item.part).join();
  const areAlike = new Set(range(depth).map(partsOf)).size === 1;
  const times = areAlike ? `× ${depth}` : say("of_layers", { n: depth });
  const [top, bottom] = [inside[0].top - 26, inside.at(-1).bottom + 9];
  return [
    shape("rect", { class: "frame", x: left, y: top, width, height: bottom - top, rx: 10 }),
    shape("text", { class: "small", x: x - 8, y: top + 11 }, say("layer_n", { n: layer })),
    shape("text", { class: "small", x: left + width - 8, y: top + 8 }, times),
  ];
}

function drawStack(layout, current, route) {
  const { stack, boxes, branch, sum } = layout;
  const { x } = boxes[0];
  const inside = boxes.filter((item) => item.inLayer);
  return [
    shape("text", { class: "heading", x, y: 10 }, say(stack)),
    inside.length > 0 && drawFrame(layout, inside),
    wiresDown(boxes),
    sum && branchWires(branch, sum),
    boxes.map((item, index) => isSum(item) && item !== sum && bypass(boxes, index)),
    [...boxes, ...branch].map((item) => drawBox(stack, item, current, route)),
  ];
}

/** The encoder's output, on its way to the decoder's cross-attention. */
function drawMemory(encoder, decoder) {
  const from = encoder.boxes.at(-1);
  const to = decoder.boxes.find((item) => item.steps.some((step) => step.inputs.M));
  if (!to) return [];
  const [turn, gutter] = [from.bottom + 26, decoder.left - COLUMN.gutter / 2];
  const entry = to.x - to.width / 2;
  return [
    wire(`M${from.x} ${from.bottom}V${turn}H${gutter}V${to.middle}H${entry}`, "memory"),
    shape("text", { class: "small", x: gutter - 14, y: turn + 10 }, "M → K, V"),
  ];
}

/** `route` holds the steps of the walk. If it runs from the output up, so do the arrows. */
function diagram(current, route) {
  let left = 0;
  const stacks = data.stacks.map((stack) => {
    const layout = layOutStack(stack, layerOnShow(stack, current), left);
    left += layout.width + COLUMN.gutter;
    return layout;
  });
  const width = left - COLUMN.gutter + 2;
  const height = Math.max(...stacks.map(({ stack, boxes }) =>
    boxes.at(-1).bottom + (stack === mainStack ? 3 : 42)));
  const attributes = {
    class: route[0].index > route.at(-1).index ? "diagram reversed" : "diagram",
    viewBox: `-1 0 ${width} ${height}`,
    style: `width: ${width / (width > 2 * COLUMN.box ? 15 : 12.5)}rem`,
    role: "group",
    "aria-label": say("diagram"),
  };
  return shape("svg", attributes,
    shape("marker", ARROW, shape("path", { d: "M0 0L5 3L0 6Z" })),
    stacks.map((stack) => drawStack(stack, current, route)),
    hasSource && drawMemory(...stacks));
}
