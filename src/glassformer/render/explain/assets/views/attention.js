// Attention by layer and head, labelled with tokens.

const MAX_RANKED = 10;

const shownTopics = () => ["cross_weights", "encoder_weights", "decoder_weights"]
  .filter((topic) => attentionSteps(topic).length);
const layersOf = (topic) => attentionSteps(topic).map((step) => step.layer);

/** The step of that layer, or for the mean the first. */
const stepAt = ({ topic, layer }) =>
  attentionSteps(topic).find((step) => step.layer === layer) ?? attentionSteps(topic)[0];

/** A translator's alignment is clearest in the mean. */
const orMean = (topic, values) =>
  oneOf([MEAN, ...values], topic === "cross_weights" ? MEAN : values[0]);

/** At first, the last token and the one before it. */
function cellField(own) {
  const [rows, columns] = stepAt(own)?.value.shape.slice(-2) ?? [0, 0];
  return cellIn(rows, columns, [rows - 1, Math.max(0, columns - 2)]);
}

const layerName = (layer) => (layer === MEAN ? say("mean_of_layers") : say("layer_n", { n: layer }));
const headLabel = (head) => (head === MEAN ? say("mean_of_heads") : say("head_n", { n: head }));

function cellControls({ cell }, map) {
  const tokens = (id, label, names, length, axis) => {
    const options = range(length).map((index) => [index, `${names[index]}  (${index})`]);
    const choose = (index) => change({ cell: cell.with(axis, index) });
    return dropdown(id, say(label), options, cell[axis], choose);
  };
  return box("row tight",
    tokens("query", "query_label", map.rowLabels, map.rows, 0),
    tokens("key", "key_label", map.columnLabels, map.columns, 1));
}

function controlsOf(own, map) {
  const withMean = (values) => [[MEAN, say("mean")], ...values.map((value) => [value, value])];
  const choose = (key, label, options) =>
    chips(key, label, options, own[key], (value) => change({ [key]: value }));
  return box("row",
    hasSource && choose("topic", "", shownTopics().map((topic) => [topic, say(topic)])),
    choose("layer", say("layer"), withMean(layersOf(own.topic))),
    choose("head", say("head_label"), withMean(range(stepAt(own).shape[1]))),
    cellControls(own, map));
}

function weightFigures(own, map) {
  const step = stepAt(own);
  const place = [hasSource && say(step.stack), layerName(own.layer), headLabel(own.head)];
  const detail = place.filter(Boolean).join(" · ");
  const [shown, whole] = [[map.rows, map.columns], step.shape.slice(-2)].map(dimensions);
  const size = shown === whole ? "" : ` · ${say("cropped", { shown, whole })}`;
  const choice = { mark: cellMark(own.cell), pick: (...cell) => change({ cell }) };
  const weights = heatmap({ ...map, ...choice, cell: [0.7, 5.5], height: 21 });
  return [
    figure(told(step).title, detail + size, weights, hint(say("cell_hint"))),
    figure(say("lines"), detail, links(map), hint(say("attention_hint"))),
  ];
}

/** The chosen cell in every head: as a grid, and with the strongest first. */
function cellFigures({ topic, layer, head, cell }, map) {
  const steps = attentionSteps(topic);
  const heads = Math.max(...steps.map((step) => step.shape[1]));
  const at = (row, index) =>
    (index < steps[row].shape[1] ? stepMatrix(steps[row], index).at(...cell) : NaN);
  const ranking = cellsOf({ rows: steps.length, columns: heads })
    .map(([row, index]) => ({ layer: steps[row].layer, head: index, value: at(row, index) }))
    .filter(({ value }) => Number.isFinite(value))
    .sort((a, b) => b.value - a.value);
  const choose = (chosen) => change({ layer: chosen.layer, head: chosen.head });
  const items = ranking.slice(0, MAX_RANKED).map((item) => ({
    label: `${item.layer}.${item.head}`,
    value: item.value,
    text: item.value.toFixed(3),
    part: item.layer === layer && item.head === head ? "attention" : "accent",
    pick: () => choose(item),
  }));
  const pair = say("cell_pair", { query: map.rowLabels[cell[0]], key: map.columnLabels[cell[1]] });
  const grid = { topic, layers: layersOf(topic), heads, at, chosen: { layer, head }, choose };
  const style = { scale: "size", leastLimit: 0.1, height: 21 };
  return [
    headGrid(say("by_head"), pair, { ...grid, ...style }, !clickAction && hint(say("head_hint"))),
    figure(say("ranking"), `${pair} · ${say("ranking_detail")}`, bars(items)),
  ];
}

function thumbnails(own) {
  const options = range(stepAt(own).shape[1]).map((head) => {
    const map = attentionMap({ ...own, head });
    return [head, [pixelsOf({ ...map, scale: "share" }), headLabel(head)]];
  });
  return box("card",
    element("b", {}, say("every_head")), " ",
    muted(`${layerName(own.layer)} · ${say("same_axes")}`),
    box("thumbnails", choices("thumbnail", options, own.head, (head) => change({ head }))));
}

function attentionView(own) {
  if (!own.topic) return box("stack", heading("attention_view"), absentWeights());
  const map = attentionMap(own);
  const [[weights, lines], [grid, ranking]] = [weightFigures(own, map), cellFigures(own, map)];
  return box("stack",
    heading(own.topic === "cross_weights" ? "alignment" : "attention_view"),
    prose(own.topic),
    absentWeights(),
    controlsOf(own, map),
    box("columns", weights, grid),
    box("columns top", lines, ranking),
    thumbnails(own));
}

addView({
  name: "attention_view",
  chapter: "attention",
  fields: {
    topic: () => oneOf(shownTopics()),
    layer: ({ topic }) => orMean(topic, layersOf(topic)),
    head: (own) => orMean(own.topic, range(stepAt(own)?.shape[1] ?? 0)),
    cell: cellField,
  },
  layerBy(by) {
    const { topic, layer } = state.own;
    change({ layer: neighbour([MEAN, ...layersOf(topic)], layer, by) });
  },
  draw: attentionView,
});
