// A slider over a run's snapshots: the prediction and attention, as they were at each.

const layersOf = (kind) => Object.keys(data.growth.attention[kind] ?? {}).map(Number);
const headsOf = (kind, layer) => data.growth.attention[kind]?.[layer].shape[1] ?? 0;
const stepName = (index) => say("step_n", { n: count(data.growth.steps[index]) });

function weightsAt({ snapshot, kind, layer, head }) {
  const tensor = data.growth.attention[kind][layer];
  const [, heads, rows, columns] = tensor.shape;
  tensor.bytes ??= atob(tensor.base64);
  const start = (snapshot * heads + head) * rows * columns;
  const readsSource = hasSource && kind !== "decoder";
  return {
    rows,
    columns,
    rowLabels: kind === "cross" ? data.labels.names : data.tokens[readsSource ? "S" : "T"],
    columnLabels: data.tokens[readsSource ? "S" : "T"],
    scale: "share",
    at: (row, column) => (tensor.bytes.charCodeAt(start + row * columns + column) / 255) ** 2,
  };
}

/** The largest weight of a row, as a mean over the rows. */
const focusOf = ({ rows, columns, at }) =>
  total(range(rows).map((row) => Math.max(...range(columns).map((column) => at(row, column))))) / rows;

/** The right token's probability, by position and snapshot. */
function labelsMap(own) {
  const { labels, steps } = data.growth;
  const scored = range(labels[0].length).filter((position) => labels[0][position] !== null);
  const at = (row, snapshot) => labels[snapshot][scored[row]];
  const rowLabels = scored.map((position) => `${data.tokens.T[position]} → ${data.labels.names[position]}`);
  const row = scored.indexOf(own.position);
  return scored.length > 0 && {
    rows: scored.length,
    columns: steps.length,
    rowLabels,
    columnLabels: steps.map(count),
    scale: "share",
    at,
    tip: (row, snapshot) => `${rowLabels[row]}  ${stepName(snapshot)}  ${percent(at(row, snapshot))}`,
    mark: { columns: [own.snapshot, own.snapshot + 1], rows: row < 0 ? undefined : [row, row + 1] },
    pick: (row, snapshot) => change({ snapshot, position: scored[row] }),
    height: 1.5 * scored.length,
  };
}

function attentionFigures(own) {
  const { kind, layer, head } = own;
  const [map, layers] = [weightsAt(own), layersOf(kind)];
  const kinds = Object.keys(data.growth.attention).map((each) => [each, say(`${each}_weights`)]);
  const [shown, whole] = [[map.rows, map.columns], [map.rowLabels.length, map.columnLabels.length]].map((x) => x.join(" × "));
  const detail = [say("layer_n", { n: layer }), say("head_n", { n: head }), stepName(own.snapshot),
    shown !== whole && say("cropped", { shown, whole })];
  return [
    kinds.length > 1 && chips("kind", "", kinds, kind, (kind) => change({ kind })),
    box("columns top",
      figure(say("attention_view"), detail.filter(Boolean).join(" · "), heatmap({ ...map, cell: [0.6, 5.5], height: 21 })),
      headGrid(say("focus"), say("focus_detail"), {
        topic: `${kind}_weights`,
        layers,
        heads: headsOf(kind, layer),
        scale: "share",
        at: (row, head) => focusOf(weightsAt({ ...own, layer: layers[row], head })),
        chosen: own,
        choose: ({ layer, head }) => change({ layer, head }),
      })),
  ];
}

function growthView(own) {
  const { steps, losses, ids, probabilities } = data.growth;
  const { snapshot, position } = own;
  const now = stepName(snapshot) + (losses ? ` · ${say("loss")} ${losses[snapshot].toFixed(2)}` : "");
  const labels = labelsMap(own);
  const peak = Math.max(...probabilities.map((each) => each[position][0])); // so that the bars grow
  const answers = guessBars(ids[snapshot][position], probabilities[snapshot][position], peak);
  return box("stack",
    heading("growth"),
    prose("growth"),
    box("timeline", slider("snapshot", say("snapshot"), { min: 0, max: steps.length - 1 }, snapshot, (snapshot) => change({ snapshot }), now)),
    box("columns top",
      figure(say("likeliest"), `${say("after", { token: data.tokens.T[position] })} · ${stepName(snapshot)}`, answers),
      labels && figure(say("right_token"), say("right_token_detail"), heatmap(labels))),
    own.kind && attentionFigures(own));
}

/** The head that changed most is the first on show. */
const opening = (index, values) => oneOf(values, values.find((x) => x === data.growth.mostChanged?.[index]));

addView({
  name: "growth",
  chapter: "training",
  fields: {
    snapshot: () => oneOf(range(data.growth.steps.length), data.growth.steps.length - 1),
    position: () => oneOf(range(data.tokens.T.length), range(data.tokens.T.length).at(data.place)),
    kind: () => opening(0, Object.keys(data.growth.attention)),
    layer: ({ kind }) => opening(1, layersOf(kind)),
    head: ({ kind, layer }) => opening(2, range(headsOf(kind, layer))),
  },
  layerBy: (by) => change({ layer: neighbour(layersOf(state.own.kind), state.own.layer, by) }),
  draw: growthView,
});
