// What the model would say after each layer.

function lensView() {
  const [ids, probabilities] = [data.lens.ids.toReversed(), data.lens.probabilities.toReversed()];
  const map = {
    rows: ids.length,
    columns: ids[0].length,
    rowLabels: streamLabels(ids.length),
    columnLabels: data.tokens.T,
    axes: [say("layer_axis"), say("position_axis")],
    scale: "share",
    at: (row, position) => probabilities[row][position][0],
    text: (row, position) =>
      [data.names[ids[row][position][0]], percent(probabilities[row][position][0])],
    tip: (row, position) => ids[row][position]
      .map((id, rank) => guessLine(id, probabilities[row][position][rank])).join("\n"),
    outlined: (row, position) => ids[row][position][0] === data.labels.ids[position],
    cell: [4.4, 14],
    height: Math.max(24, 1.4 * ids.length),
  };
  return box("stack",
    heading("lens"),
    prose("lens"),
    figure(say("lens_map"), frameHint(map), heatmap(map)));
}

addView({ name: "lens", chapter: "prediction", draw: lensView });
