// Attention's heads: their weights, and a grid of one number for each.

const MEAN = -1; // in place of a layer or a head

const attentionSteps = (topic) => data.steps.filter((step) => step.topic === topic);

/** Why some layers have no weights to show. */
const absentWeights = () => ["linear_layers", "no_weights"]
  .map((key) => story().passages[key] && muted(story().passages[key]));

// What a click in a grid can do, besides choosing the head. A head is { topic, layer, head }, and
// an action is { name, isOffered(topic), act(head), isMarked(head) }. Its name is its label's key.
const headActions = [];
const addHeadAction = (action) => headActions.push(action);
let clickAction = null; // the name of the one in hand

/** A figure of layers by heads. `map` adds to the heat map: `at(row, head)`, `scale` and so on. */
function headGrid(title, detail, { topic, layers, heads, chosen, choose, ...map }) {
  const offered = headActions.filter((action) => action.isOffered(topic));
  const action = offered.find(({ name }) => name === clickAction);
  const headAt = (row, head) => ({ topic, layer: layers[row], head });
  const row = layers.indexOf(chosen?.layer);
  const grid = {
    rows: layers.length,
    columns: heads,
    rowLabels: layers.map((n) => say("layer_n", { n })),
    columnLabels: range(heads).map(String),
    mark: row >= 0 && chosen.head >= 0 && { rows: [row, row + 1], columns: [chosen.head, chosen.head + 1] },
    outlined: (...cell) => offered.some(({ isMarked }) => isMarked(headAt(...cell))),
    pick: (...cell) => (action?.act ?? choose)?.(headAt(...cell)),
    ...map,
  };
  const options = [[null, say("attention_view")], ...offered.map(({ name }) => [name, say(name)])];
  const take = (name) => {
    clickAction = name;
    draw();
  };
  const modes = offered.length > 0 && chips("click", "", options, action?.name ?? null, take);
  return figure(title, detail, heatmap(grid), modes);
}

/** One head's weights, or the mean over whichever of `layer` and `head` is MEAN. */
function attentionMap({ topic, layer, head }) {
  const steps = attentionSteps(topic).filter((step) => layer === MEAN || step.layer === layer);
  const heads = head === MEAN ? range(steps[0].shape[1]) : [head];
  const maps = steps.flatMap((step) => heads.map((index) => stepMatrix(step, index)));
  const { rows, columns, rowLabels, columnLabels } = maps[0];
  const mean = new Float32Array(rows * columns);
  for (const map of maps) {
    mean.forEach((sum, index) => (mean[index] = sum + map.at(Math.floor(index / columns), index % columns) / maps.length));
  }
  return {
    rows,
    columns,
    // A decoder position reads the source in order to write its label, so that names the row.
    rowLabels: topic === "cross_weights" ? data.labels.names : rowLabels,
    columnLabels,
    scale: layer === MEAN || head === MEAN ? "size" : "share", // a mean is flatter than any head
    leastLimit: Math.min(1, 3 / columns),
    at: (row, column) => mean[row * columns + column],
  };
}
