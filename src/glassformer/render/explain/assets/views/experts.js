// Which experts each token went to, and how many tokens each expert got.

const routedLayers = () => data.routing.map(({ layer }) => layer);
const expertName = (n) => say("expert_n", { n });

/** A row for each token, with its experts in the order of the router's choice. */
function chosenMap({ chosen, shares }) {
  const nameAt = (position, rank) => expertName(chosen[position][rank]);
  return {
    rows: chosen.length,
    columns: chosen[0].length,
    rowLabels: data.tokens.T,
    columnLabels: chosen[0].map((_, rank) => `k = ${rank}`),
    scale: "share",
    at: (position, rank) => shares[position][rank],
    text: (position, rank) => [nameAt(position, rank), shares[position][rank].toFixed(2)],
    tip: (position, rank) => `${nameAt(position, rank)}  ${precise(shares[position][rank])}`,
    cell: [5, 14],
    height: 2.4 * chosen.length,
    bare: true,
  };
}

/** A row for each token and a column for each expert, empty where the token did not go. */
function routesMap({ chosen, shares, loads }) {
  return {
    rows: chosen.length,
    columns: loads.length,
    rowLabels: data.tokens.T,
    axes: [say("axis_T"), say("axis_Nx")],
    sums: true,
    scale: "size",
    at: (position, expert) => shares[position][chosen[position].indexOf(expert)] ?? 0,
    height: 2 * chosen.length,
  };
}

function loadsMap(chosen) {
  const { routing } = data;
  const at = (row, expert) => routing[row].loads[expert];
  const columns = routing[0].loads.length;
  return {
    rows: routing.length,
    columns,
    rowLabels: routing.map(({ layer }) => say("layer_n", { n: layer })),
    axes: [say("layer_axis"), say("axis_Nx")],
    scale: "size",
    at,
    text: columns <= 32 ? (row, expert) => String(at(row, expert)) : undefined,
    tip: (row, expert) => `${expertName(expert)}  ${at(row, expert)}`,
    mark: { rows: [chosen, chosen + 1] },
    pick: (row) => change({ layer: routing[row].layer }),
    cell: [columns <= 32 ? 1.5 : 0.15, 5],
    height: 2 * routing.length,
  };
}

function expertsView(own) {
  const index = routedLayers().indexOf(own.layer);
  const routing = data.routing[index];
  const layers = routedLayers().map((layer) => [layer, layer]);
  const layer = say("layer_n", { n: routing.layer });
  const figures = [
    figure(say("chosen"), layer, heatmap(chosenMap(routing))),
    figure(say("routes"), layer, heatmap(routesMap(routing))),
  ];
  return box("stack",
    heading("experts"),
    prose("experts"),
    chips("layer", say("layer"), layers, own.layer, (layer) => change({ layer })),
    routing.loads.length <= 16 ? box("columns top", figures) : figures,
    prose("loads"),
    figure(say("loads"), say("loads_detail"), heatmap(loadsMap(index))));
}

addView({
  name: "experts",
  chapter: "forward",
  isShown: () => data.routing.length > 0,
  fields: { layer: () => oneOf(routedLayers()) },
  layerBy: (by) => change({ layer: neighbour(routedLayers(), state.own.layer, by) }),
  draw: expertsView,
});
