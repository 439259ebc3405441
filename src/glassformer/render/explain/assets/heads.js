// Attention's heads: their weights, and a grid of one number for each.

const MEAN = -1; // in place of a layer or a head

/** With the weights that the model went on with, if an ablation replaced them. */
const attentionSteps = (topic) => data.steps.filter((step) => step.topic === topic)
  .map((step) => ({ ...step, value: (stepsByName.get(`${step.name}.replaced`) ?? step).value }));

function isAblated({ topic, layer, head }) {
  const stack = topic === "encoder_weights" ? "encoder" : "decoder";
  const core = `${stack}.blocks.${layer}.${topic === "cross_weights" ? "cross" : "attention"}.core`;
  return data.intervention?.replaced
    .some(({ step, heads }) => step === core && (heads ?? [head]).includes(head));
}

/** Why some layers have no weights to show. */
const absentWeights = () => ["linear_layers", "no_weights"]
  .map((key) => story().passages[key] && muted(story().passages[key]));

/** One head's weights, or the mean over whichever of `layer` and `head` is MEAN. */
function attentionMap({ topic, layer, head }) {
  const maps = attentionSteps(topic)
    .filter((step) => layer === MEAN || step.layer === layer)
    .flatMap((step) => range(step.shape[1])
      .filter((index) => head === MEAN || index === head)
      .map((index) => stepMatrix(step, index)));
  const { rows, columns } = maps[0];
  const mean = new Float32Array(rows * columns);
  for (const map of maps) {
    for (let index = 0; index < mean.length; index++) {
      mean[index] += map.at(Math.floor(index / columns), index % columns) / maps.length;
    }
  }
  return {
    ...maps[0],
    scale: layer === MEAN || head === MEAN ? "size" : "share", // a mean is flatter than any head
    leastLimit: Math.min(1, 3 / columns),
    sums: sumsFor(attentionSteps(topic)[0]),
    at: (row, column) => mean[row * columns + column],
  };
}

// What a click in a grid can do, besides choosing the head. A head is { topic, layer, head }, and
// an action is { name, act(head), isMarked(head) }. Its name is its label's key.
const headActions = [];
let clickAction = null; // the name of the one in hand

function clickModes(action) {
  const options = [null, ...headActions.map(({ name }) => name)];
  const captions = options.map((name) => [name, say(name ?? "click_shows")]);
  return chips("click", say("click"), captions, action?.name ?? null, (name) => {
    clickAction = name;
    draw();
  });
}

/** A figure of layers by heads. `map` adds to the heat map: `at(row, head)`, `scale` and so on. */
function headGrid(title, detail, { topic, layers, heads, chosen, choose, ...map }, ...below) {
  const action = headActions.find(({ name }) => name === clickAction);
  const act = action?.act ?? choose;
  const headAt = (row, head) => ({ topic, layer: layers[row], head });
  const row = layers.indexOf(chosen?.layer);
  const grid = {
    rows: layers.length,
    columns: heads,
    rowLabels: layers.map((n) => say("layer_n", { n })),
    columnLabels: range(heads).map(String),
    axes: [say("layer_axis"), say("axis_H")],
    mark: row >= 0 && chosen.head >= 0 && cellMark([row, chosen.head]),
    crossed: (...cell) =>
      isAblated(headAt(...cell)) || headActions.some(({ isMarked }) => isMarked(headAt(...cell))),
    pick: act && ((...cell) => act(headAt(...cell))),
    ...map,
  };
  const modes = headActions.length > 0 && clickModes(action);
  return figure(title, detail, heatmap(grid), modes, below);
}
